"""`dkgp.pretrain`, and the regressor that it returns."""

import os
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from sklearn.base import clone

from dkgp.estimators.options import context_of
from dkgp.estimators.reading import AnyEncoder, Given
from dkgp.estimators.regressor import Regressor
from dkgp.estimators.tasks import OWNER, extended, read_tasks
from dkgp.families import Family, Verbose
from dkgp.families.transfer import Pretrained, learn, prior_alone
from dkgp.tables import Table


@dataclass(frozen=True, eq=False, repr=False)
class LearnedPrior:
    """How the tasks' columns were read, and the `TaskPrior` on them. It never changes, so copies share it."""

    encoder: AnyEncoder
    learned: Any

    def __repr__(self) -> str:
        return "<learned from {tasks:,} tasks of {rows:,} rows in all>".format(**self.learned.report)

    def __deepcopy__(self, _: Any) -> Self:
        return self


class PretrainedRegressor(Regressor):
    """A GP whose mean and deep kernel were learned on other tasks. `dkgp.pretrain` makes one.

    `fit` conditions that prior on a new task's rows, from one upwards, and leaves the networks as they are. From three
    rows it also fits the plain GP, and mixes the two by their evidence. So on a task unlike the others it becomes the
    plain GP. Each fit starts from the same prior, which `clone`, `pickle` and `dkgp.save` keep.

    Args:
        prior: What `dkgp.pretrain` learned.
        max_time: A budget in seconds for the plain GP's part of a fit.
        random_state: Seeds the draws of the hyperparameters. `None` is seed 0, so fits repeat.
        max_iter: The most steps for the plain GP's hyperparameters.
        warm_start: It changes nothing, since a fit always starts from the prior.
        device: A torch device. The CPU by default.
        dtype: The precision in which the plain GP is trained. The posterior is float64 either way.
        verbose: Show progress bars. `"auto"` shows them for long work at a terminal or in a notebook.
        checkpoint: A file that keeps the plain GP's training. If it exists, the fit goes on from there.
        distributed: Under `torchrun`, the ranks' rows are gathered and fitted by one, and all end with the same model.

    Attributes:
        posterior_ (Posterior): The torch-level posterior, which takes `encode(X)`.
        diagnostics_ (dict): `prior_weight` is the learned prior's share of the mixture, and the plain GP has the rest.
            The entries that begin with `pretraining` count the tasks, and give the errors on held-out ones.
        kernel_ (Kernel): The kernel of whichever of the two has more weight.
        noise_variance_ (float): Its noise variance.
        log_marginal_likelihood_value_ (float): An estimate of the log evidence of the two together.
        encoded_columns_ (list): The names of the columns of `encode(X)`.
        history_ (History): A record for each step of the plain GP's training.
        n_iter_ (int): The number of those steps.
        warnings_ (list): The messages of the warnings that the fit gave.

    Example:
        >>> import numpy as np, dkgp
        >>> x = np.linspace(0, 1, 10)[:, None]
        >>> prior = dkgp.pretrain([(x, a + x[:, 0]) for a in range(6)], max_iter=30)
        >>> prior.fit([[0.0]], [2.0]).predict([[1.0]]).round()
        array([3.])
    """

    _family = Pretrained
    prior: LearnedPrior

    def __init__(
        self,
        prior: LearnedPrior,
        max_time: float | None = None,
        random_state: Any = None,
        *,
        max_iter: int | None = None,
        warm_start: bool = False,
        device: str | torch.device | None = None,
        dtype: Any = None,
        verbose: Verbose = "auto",
        checkpoint: str | os.PathLike[str] | None = None,
        distributed: bool = False,
    ) -> None:
        self._store(locals())

    def _check(self, family: Family) -> None:
        if not isinstance(self.prior, LearnedPrior):
            raise TypeError(f"prior must be a pretrained model's, not {self.prior!r}. Call dkgp.pretrain(tasks).")
        super()._check(family)

    def _known_encoder(self, given: Given | None) -> AnyEncoder:
        return extended(self.prior.encoder, given and given.table)

    def _before_any_row(self, row: Table) -> Self:
        """Return a copy that predicts from the prior alone, and does nothing else. `row` is any one row."""
        model, encoder = clone(self), extended(self.prior.encoder, row)
        x = encoder.transform(row, OWNER).to(context_of(self.get_params()).device)
        posterior = prior_alone(self.prior.learned, x, encoder.layout()[1])
        vars(model).update(posterior_=posterior, _encoder=encoder, _target_names=None)
        return model

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = False
        return tags


def pretrain(
    tasks: Any,
    network: torch.nn.Module | None = None,
    max_time: float | None = None,
    random_state: Any = None,
    *,
    max_iter: int | None = None,
    device: str | torch.device | None = None,
    verbose: Verbose = "auto",
) -> PretrainedRegressor:
    """Learn a mean and a deep kernel from related tasks, for a regressor that fits a new one from a few rows.

    Three networks are trained on the tasks' summed evidence (Patacchiola et al. 2020; Wistuba & Grabocka 2021), each
    without a third of them, and are averaged. The tasks that a network did not see stop its training, and set the
    width of the intervals.

    Args:
        tasks: Two or more pairs `(X, y)`, in a list or a dict. Each X is a frame, an array or images, with the same
            columns; each y is `(n,)`. Tasks may differ in their rows, and in how many they have.
        network: Maps a batch of encoded rows to features, from which the mean and the kernel are made. It is copied.
            By default a small residual network.
        max_time: A budget in seconds. Without one, the result does not depend on the machine's speed.
        random_state: Seeds the folds, the weights and the batches, and later fits. `None` is seed 0.
        max_iter: The most steps for each network. By default from 300 to 1,500, by the number of rows.
        device: A torch device for training and for later fits. The CPU by default.
        verbose: Show progress bars. `"auto"` shows them for long work at a terminal or in a notebook.

    Returns:
        An unfitted regressor, which also serves as the `surrogate` of `bo.Optimizer`.

    Example:
        >>> import numpy as np, dkgp
        >>> x = np.linspace(-3, 3, 30)[:, None]
        >>> tasks = [(x, size * np.sin(x[:, 0])) for size in (1, 2, 4, 5, 6, 8)]
        >>> prior = dkgp.pretrain(tasks, max_iter=100)
        >>> model = prior.fit([[0.5], [1.0]], 3 * np.sin([0.5, 1.0]))
        >>> model.predict([[-np.pi / 2]]).round()
        array([-3.])
    """
    options = {"max_time": max_time, "max_iter": max_iter, "dtype": None, "warm_start": False}
    shared = {"random_state": random_state, "device": device, "verbose": verbose}
    context, (encoder, x, y, sizes) = context_of(options | shared), read_tasks(tasks)
    context = replace(context, columns=encoder.layout()[1])
    learned = learn(x.to(context.device), y.to(context.device), sizes, network, context)
    shared |= {} if random_state is None or isinstance(random_state, int) else {"random_state": context.seed}
    return PretrainedRegressor(LearnedPrior(encoder, learned), **shared)
