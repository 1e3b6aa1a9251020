"""Internal: calling, copying and inspecting finite torch networks, and their Jacobians."""

from dkgp.networks.jacobians import Jacobians
from dkgp.networks.modules import (
    Residual,
    copy_of,
    mixed_row_precision,
    needs_tokens,
    precision,
    precisions,
    reads_codes,
    takes_rows,
    use_dense_gradients,
)
from dkgp.networks.pieces import Piece

__all__ = [
    "Jacobians",
    "Piece",
    "Residual",
    "copy_of",
    "mixed_row_precision",
    "needs_tokens",
    "precision",
    "precisions",
    "reads_codes",
    "takes_rows",
    "use_dense_gradients",
]
