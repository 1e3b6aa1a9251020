"""Deep kernel learning: a network and a GP, trained together."""
