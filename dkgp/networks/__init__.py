"""Internal: calling, copying and inspecting finite torch networks, and their Jacobians."""

from dkgp.networks.jacobians import Jacobians as Jacobians
from dkgp.networks.modules import Residual as Residual
from dkgp.networks.modules import copy_of as copy_of
from dkgp.networks.modules import mixed_row_precision as mixed_row_precision
from dkgp.networks.modules import needs_tokens as needs_tokens
from dkgp.networks.modules import precision as precision
from dkgp.networks.modules import precisions as precisions
from dkgp.networks.modules import reads_codes as reads_codes
from dkgp.networks.modules import takes_rows as takes_rows
from dkgp.networks.modules import use_dense_gradients as use_dense_gradients
from dkgp.networks.pieces import Piece as Piece
