"""What several families need of finite torch networks."""

from dkgp.networks.jacobians import Jacobians
from dkgp.networks.modules import Residual, needs_tokens, precision, reads_codes, takes_rows

__all__ = ["Jacobians", "Residual", "needs_tokens", "precision", "reads_codes", "takes_rows"]
