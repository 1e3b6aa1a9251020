"""What the GP estimators can say about the terms of their kernel."""

from typing import Any

from dkgp.estimators.base import Estimator
from dkgp.posteriors.components import components
from dkgp.predictive import ArrayPredictive


class Additive(Estimator):
    """An estimator whose latent function is a mean function plus one function for each term of its kernel."""

    def predict_components(self, X: Any) -> dict[str, ArrayPredictive]:
        """Take the latent function apart, into the mean and each term of the kernel's sum.

        The components' means add up to that of `predict_dist(X, latent=True)`: for counts the log rate, and for a
        classifier the logits. With `warp`, they add up on the warped scale, and are given on it. Their variances do not
        add up, since the data often fixes a sum better than its terms.

        Args:
            X: m rows with the training columns.

        Returns:
            A Gaussian distribution with values `(m,)` or `(m, c)` for each name. `"mean"` is the fitted mean function.
                The others have the names of a `kernels.Sum`, or else those of the terms' classes, such as `"Matern"`.
        """
        x, names = self.encode(X), getattr(self, "_target_names", None)
        return {name: ArrayPredictive(part, names) for name, part in components(self.posterior_, x).items()}
