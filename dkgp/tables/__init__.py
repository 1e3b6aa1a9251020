"""The caller's tables, arrays and tensors, turned into float64 tensors."""

from dkgp.tables.cells import Table, read_table
from dkgp.tables.encoder import Encoder
from dkgp.tables.targets import read_noise, read_targets, read_weights

__all__ = ["Encoder", "Table", "read_noise", "read_table", "read_targets", "read_weights"]
