"""Internal: reading the caller's tables, arrays, images and CSV files, and encoding them as float64 tensors."""

from dkgp._state.imports import lazy
from dkgp.tables.cells import Table, read_table
from dkgp.tables.encoder import Encoder
from dkgp.tables.targets import read_noise, read_targets, read_weights

lazy(__name__)

__all__ = ["Encoder", "Table", "read_noise", "read_table", "read_targets", "read_weights"]
