"""Deep kernel processes: priors over each layer's Gram matrix, with global inducing points."""
