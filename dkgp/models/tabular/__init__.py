"""Internal: the GPs with many hyperparameters that AutoGP fits to a table, and their training on folds."""

from dkgp._state.imports import lazy

lazy(__name__)
