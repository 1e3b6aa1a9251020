"""What several families need of finite torch networks."""

from dkgp.networks.jacobians import Jacobians
from dkgp.networks.modules import Residual, copy_of, needs_tokens, precision, reads_codes, takes_rows
from dkgp.networks.pieces import Piece

__all__ = ["Jacobians", "Piece", "Residual", "copy_of", "needs_tokens", "precision", "reads_codes", "takes_rows"]
