"""Internal: the GPs with many hyperparameters that AutoGP fits to a table, and their training on folds."""
