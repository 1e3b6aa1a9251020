"""The one training loop."""

import warnings
from typing import Any

import torch
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from dkgp._checks import check_choice, check_count, check_positive
from dkgp._state import differentiating, seed_from, seeded
from dkgp.training import adam, lbfgs
from dkgp.training.averaging import BestAverage
from dkgp.training.objective import ModelLoss
from dkgp.training.run import History, Run, Verbose


def train(
    model: torch.nn.Module,
    data: Any,
    *,
    optimizer: str = "auto",
    max_iter: int | None = None,
    max_time: float | None = None,
    batch_size: int | None = None,
    learning_rate: float = 0.01,
    validation_data: Any = None,
    random_state: Any = None,
    verbose: Verbose = "auto",
) -> History:
    """Minimise `model.loss(*batch)`, changing the model in place.

    Args:
        model: A module with a `loss` method: one from `dkgp.models`, or your own. If it also has
            `search(run, *data)`, that chooses where L-BFGS starts. Adam looks for a number of `warm_up`
            steps, and for `parameter_groups()`: dicts of `params`, `weight_decay`, a `pace` for the step size,
            and `rotate` to step in the eigenbases of each matrix's gradients.
        data: A tuple of tensors with a row for each example, such as `(x, y)`, or a `DataLoader`.
        optimizer: `"lbfgs"` on all rows at once, or `"adam"`. `"auto"` takes Adam for minibatches.
        max_iter: The most steps. By default 200 for each start of L-BFGS, and 1,000 for Adam.
        max_time: The most seconds. Adam's schedule stretches to fill them unless `max_iter` ends it first.
        batch_size: Cut the tensors into minibatches of this many rows.
        learning_rate: Adam's first step size, which falls linearly to zero.
        validation_data: Held-out tensors, for Adam. A running average of the weights is scored on them, by the
            model's `validation_loss` or else its `loss`. The best is kept, and training ends once it is long past.
        random_state: Seeds the order of the rows, and any randomness inside the loss. `None` is seed 0.
        verbose: Show a progress bar. `"auto"` shows one for long work at a terminal or in a notebook.

    Returns:
        The loss at each step, and why training ended.

    Example:
        >>> import torch, dkgp
        >>> x = torch.linspace(0, 1, 20, dtype=torch.float64)[:, None]
        >>> y = torch.sin(6 * x[:, 0])
        >>> model = dkgp.models.ExactGP.for_data(x, y)
        >>> history = dkgp.train(model, (x, y))
        >>> history.loss[-1] < history.loss[0]
        True
    """
    trainee: Any = model
    if not isinstance(model, torch.nn.Module) or not callable(getattr(model, "loss", None)):
        raise TypeError(
            f"model must be a torch.nn.Module with a method loss(*batch), not a {type(model).__name__}. "
            "To train an estimator, call its fit."
        )
    check_choice("optimizer", optimizer, ["auto", "lbfgs", "adam"])
    check_positive("learning_rate", learning_rate)
    tensors = _tensors(data)
    if batch_size is not None and tensors is None:
        raise ValueError("batch_size applies to tensors. Set a DataLoader's batch size on the DataLoader.")
    held_out = None if validation_data is None else _tensors(validation_data)
    if validation_data is not None and (held_out is None or optimizer == "lbfgs"):
        raise ValueError("validation_data must be a tuple of tensors, such as (x, y), and needs optimizer='adam'.")
    whole = tensors is not None and batch_size is None
    if optimizer == "lbfgs" and not whole:
        raise ValueError("optimizer='lbfgs' needs all rows at once. Pass tensors and no batch_size, or use 'adam'.")
    if hasattr(model, "search") and not whole:
        raise ValueError(
            f"{type(model).__name__}'s loss needs all rows at once, so minibatches would fit another model. "
            "Pass tensors and no batch_size, or use dkgp.models.variational_gp."
        )
    seed = 0 if random_state is None else seed_from("random_state", random_state)

    with Run(max_iter, max_time, verbose, seed) as run, differentiating(), seeded(seed):
        history = run.history
        if not any(parameter.requires_grad for parameter in model.parameters()):
            return history
        if optimizer == "adam" or not whole or held_out:
            if tensors is None:
                size, batches = getattr(data, "batch_size", None) or 256, adam.repeated(data)
            else:
                size = len(tensors[0]) if batch_size is None else check_count("batch_size", batch_size)
                batches = adam.shuffled(tensors, size, seed)
            best = BestAverage(model, held_out, size) if held_out else None
            history.stopped = adam.descend(model, batches, learning_rate, run, best)
        elif tensors and hasattr(model, "search"):
            history.stopped = trainee.search(run, *tensors)
        elif tensors:
            history.stopped = lbfgs.minimize(ModelLoss(model, tensors), run).stopped
    if history.stopped == "diverged":
        warnings.warn(
            "The loss or its gradient was not finite, so the model keeps its last good parameters. "
            "Check the kernel and its starting values, or with Adam lower learning_rate.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return history


def _tensors(data: Any) -> list[Tensor] | None:
    """The data as tensors of equal length, or `None` if it is a source of batches."""
    parts = [data] if isinstance(data, Tensor) else data
    if isinstance(parts, tuple | list) and parts and all(isinstance(part, Tensor) for part in parts):
        lengths = [len(part) for part in parts]
        if min(lengths) == 0 or len(set(lengths)) > 1:
            raise ValueError(f"data's tensors must have the same number of rows, and at least one, not {lengths}.")
        return list(parts)
    if isinstance(data, tuple) or hasattr(data, "__array__") or not hasattr(data, "__iter__"):
        raise TypeError("data must be a tuple of tensors, such as (x, y), or a DataLoader. Use torch.as_tensor.")
    return None
