"""The gradient of any estimator's function."""


class Slopes:
    """Gives an estimator `predict_gradient`."""
