"""GPClassifier beside scikit-learn's GP classifier and logistic regression, on scikit-learn's own data."""

import argparse
import itertools
import time
import warnings

import numpy as np
from common import Report, Worker, standard_error
from sklearn import datasets
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.gaussian_process.kernels import RBF
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

SETS, SPLITS = ["breast_cancer", "wine", "digits"], 10
SIDES = ["dkgp", "sklearn_gp", "logistic"]


def run(side: str, name: str, seed: int) -> tuple[float, float]:
    """The log loss on a held-out fifth, and the seconds that the fit took."""
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    x, x_test, y, y_test = train_test_split(x, y, test_size=0.2, stratify=y, random_state=seed)
    if side == "dkgp":
        import dkgp

        model = dkgp.GPClassifier()
    else:
        warnings.simplefilter("ignore")
        gp = GaussianProcessClassifier(1.0 * RBF(x.shape[1] ** 0.5))
        model = make_pipeline(StandardScaler(), gp if side == "sklearn_gp" else LogisticRegression(max_iter=1000))
    began = time.perf_counter()
    model.fit(x, y)
    seconds = time.perf_counter() - began
    return log_loss(y_test, model.predict_proba(x_test)), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="replace the file under results/")
    report = Report("classification", parser.parse_args().write)
    with Worker() as first, Worker() as second:
        first(run, "dkgp", "wine", 0)
        for name in SETS:
            losses, seconds = np.full((2, len(SIDES), SPLITS), np.nan)
            for seed, (i, side) in itertools.product(range(SPLITS), enumerate(SIDES)):
                if not (seed and (name, side) == ("digits", "sklearn_gp")):  # each of those takes minutes
                    losses[i, seed], seconds[i, seed] = (first if side == "dkgp" else second)(run, side, name, seed)
            for side, loss, took in zip(SIDES, losses, seconds, strict=True):
                report.row(set=name, model=side, log_loss=np.nanmean(loss), seconds=np.nanmedian(took))
            gap = losses[0] - losses[1 + np.nanmean(losses[1:], 1).argmin()]
            text = f"log loss less the better peer's is {gap.mean():+.4f} ± {standard_error(gap):.4f}"
            report.target(f"{text}; at most one standard error above 0", gap.mean() <= standard_error(gap))
        ratio = seconds[1, 0] / seconds[0, 0]
        report.target(f"{ratio:.1f} times faster than scikit-learn's GP on digits; at least 5", ratio >= 5)
    report.finish()


if __name__ == "__main__":
    main()
