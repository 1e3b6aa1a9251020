"""What several families need of finite torch networks."""

from dkgp.networks.jacobians import Jacobians
from dkgp.networks.modules import Residual, precision, takes_rows, takes_tokens

__all__ = ["Jacobians", "Residual", "precision", "takes_rows", "takes_tokens"]
