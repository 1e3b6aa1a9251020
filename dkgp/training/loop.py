"""The one training loop."""

import copy
import os
from dataclasses import dataclass, replace
from typing import Any

import torch
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from dkgp import linalg
from dkgp._checks import check_choice, check_count, check_positive
from dkgp._state import differentiating, run_seeded, seed_from
from dkgp._warnings import warn
from dkgp.runtime import ranks
from dkgp.runtime.checkpoint import Stage, checkpointing
from dkgp.storage import digest
from dkgp.training import adam, lbfgs
from dkgp.training.batches import Batches, Repeated, Shuffled
from dkgp.training.objective import ModelLoss
from dkgp.training.run import History, Run, Stop, Verbose, check_budget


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
    checkpoint: str | os.PathLike[str] | None = None,
    distributed: bool = False,
) -> History:
    """Minimise `model.loss(*batch)`, changing the model in place.

    Args:
        model: A module with a `loss` method: one from `dkgp.models`, or your own. If it also has
            `search(run, *data)`, that chooses where L-BFGS starts. Adam looks for a number of `warm_up`
            steps, how many `recoveries` from a failed step it may make, a multiple of the gradient's recent size at
            which to `clip` it, and `parameter_groups()`: dicts of `params`, `weight_decay`, a `pace` for the step
            size, and `rotate` for SOAP, which steps in the eigenbases of each matrix's gradients.
        data: A tuple of tensors with a row for each example, such as `(x, y)`, or a `DataLoader`.
        optimizer: `"lbfgs"` on all rows at once, or `"adam"`. `"auto"` takes Adam for minibatches, and for
            deep kernel processes and machines.
        max_iter: The most steps. By default 200 for each start of L-BFGS, and 1,000 for Adam.
        max_time: The most seconds. Adam's schedule stretches to fill them unless `max_iter` ends it first.
        batch_size: Cut the tensors into minibatches of this many rows.
        learning_rate: Adam's first step size, which falls linearly to zero.
        validation_data: Held-out tensors, for Adam. A running average of the weights is scored on them, by the
            model's `validation_loss` or else its `loss`. The best is kept, and training ends once it is long past.
        random_state: Seeds the order of the rows, and any randomness inside the loss. `None` is seed 0.
        verbose: Show a progress bar. `"auto"` shows one for long work at a terminal or in a notebook.
        checkpoint: A file that keeps the run's state. If it exists, training goes on from there.
        distributed: Under `torchrun`, each rank passes its own rows and all end with the same model. The loss must
            be a mean over the batch's rows, and `batch_size` is that of the average rank. For a method that needs all
            rows at once, they are gathered on rank 0.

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
    with ranks.sharing(distributed):
        if not isinstance(model, torch.nn.Module) or not callable(getattr(model, "loss", None)):
            raise TypeError(
                f"model must be a torch.nn.Module with a method loss(*batch), not a {type(model).__name__}. "
                "To train an estimator, call its fit."
            )
        tensors, held_out = _tensors(data), None if validation_data is None else _tensors(validation_data)
        if validation_data is not None and (held_out is None or optimizer == "lbfgs"):
            raise ValueError("validation_data must be a tuple of tensors, such as (x, y), and needs optimizer='adam'.")
        uses_adam = _uses_adam(model, optimizer, tensors, batch_size) or held_out is not None
        seed = 0 if random_state is None else seed_from("random_state", random_state)
        check_budget(max_iter, max_time, verbose)
        settings = max_iter, max_time, batch_size, check_positive("learning_rate", learning_rate), seed, verbose
        training = _Training(model, tensors or data, tensors is not None, held_out, uses_adam, *settings)
        if distributed:
            ranks.check_same(
                lambda: training.plan | {"checkpoint": checkpoint is None}, "Give each the same arguments."
            )
        remedy = "Lower batch_size, or use a smaller model."
        with (
            checkpointing(checkpoint, lambda: training.identity(random_state)),
            linalg.within_memory("Training", remedy),
        ):
            history = training.run()
    if history.stopped == "diverged":
        warn(
            "The loss or its gradient was not finite, so the model keeps its last good parameters. "
            "Check the kernel and its starting values, or with Adam lower learning_rate.",
            ConvergenceWarning,
        )
    return history


def _uses_adam(model: Any, optimizer: str, tensors: list[Tensor] | None, batch_size: int | None) -> bool:
    check_choice("optimizer", optimizer, ["auto", "lbfgs", "adam"])
    if batch_size is not None and tensors is None:
        raise ValueError("batch_size applies to tensors. Set a DataLoader's batch size on the DataLoader.")
    if batch_size is not None:
        check_count("batch_size", batch_size)
    whole = tensors is not None and batch_size is None
    if optimizer == "lbfgs" and not whole:
        raise ValueError("optimizer='lbfgs' needs all rows at once. Pass tensors and no batch_size, or use 'adam'.")
    if hasattr(model, "search") and not whole:
        raise ValueError(
            f"{type(model).__name__}'s loss needs all rows at once, so minibatches would fit another model. "
            "Pass tensors and no batch_size, or use dkgp.models.variational_gp."
        )
    return not whole or (getattr(model, "optimizer", None) if optimizer == "auto" else optimizer) == "adam"


@dataclass
class _Training:
    """`train`'s arguments, once they are checked."""

    model: Any
    data: Any
    has_tensors: bool
    held_out: list[Tensor] | None
    uses_adam: bool
    max_iter: int | None
    max_time: float | None
    batch_size: int | None
    learning_rate: float
    seed: int
    verbose: Verbose

    @property
    def _outline(self) -> str:
        shapes = [(name, getattr(value, "shape", None)) for name, value in self.model.state_dict().items()]
        return digest([type(self.model).__name__, *shapes])

    @property
    def plan(self) -> dict[str, Any]:
        """The settings that all ranks must share. Their clocks may differ."""
        options = {name: getattr(self, name) for name in ("max_iter", "batch_size", "learning_rate")}
        present = {"max_time": self.max_time is None, "validation_data": self.held_out is None}
        return options | present | {"model": self._outline, "optimizer": self.uses_adam}

    def identity(self, random_state: Any) -> dict[str, str]:
        """Return the digests that a checkpoint must share with this run."""
        rows = self.data if self.has_tensors else Repeated(self.data).known()
        options = {name: getattr(self, name) for name in ("max_iter", "max_time", "batch_size", "learning_rate")}
        options |= {
            "optimizer": self.uses_adam,
            "random_state": self.seed if isinstance(random_state, int | None) else "",
        }
        digests = {"model": self._outline, "data": digest(rows), "validation_data": digest(self.held_out or ())}
        return digests | {name: repr(value) for name, value in options.items()}

    def run(self) -> History:
        """Train, unless a checkpoint has the result."""
        model = self.model
        if not any(parameter.requires_grad for parameter in model.parameters()):
            return History()
        if ranks.active() and self.has_tensors:
            _check_shards(self.data)
            if not self.uses_adam or hasattr(model, "search") or getattr(model, "exact", False):
                whole = replace(
                    self, data=ranks.joined(self.data), held_out=self.held_out and ranks.joined(self.held_out)
                )
                history, state = ranks.first(lambda: (whole.run(), model.state_dict()))
                model.load_state_dict(state)
                return history
        stage = Stage("training", self._outline)
        if stage.saved is not None and stage.saved.get("finished"):
            model.load_state_dict(stage.saved["model"])
            return copy.deepcopy(stage.saved["history"])
        seed = (self.seed + ranks.rank()) % 2**64
        with Run(self.max_iter, self.max_time, self.verbose, seed) as run, differentiating():
            run.history.stopped = run_seeded(seed, model, lambda: self._descend(run, stage))
        if stage:
            stage.keep({"finished": True, "model": dict(adam.snapshot(model)), "history": copy.deepcopy(run.history)})
        return run.history

    def _descend(self, run: Run, stage: Stage) -> Stop:
        if not self.uses_adam and hasattr(self.model, "search"):
            return self.model.search(run, *self.data)
        if not self.uses_adam:
            return lbfgs.minimize(ModelLoss(self.model, self.data), run).stopped
        batches: Batches
        if self.has_tensors:
            size = self.batch_size or ranks.count(len(self.data[0]))
            batches = Shuffled(self.data, size, run.seed)
        else:
            size, batches = getattr(self.data, "batch_size", None) or 256, Repeated(self.data)
        if ranks.active() and not ranks.count(batches.rows):
            raise ValueError("data has no rows on any rank. Give at least one of them some.")
        held_out = (self.held_out, size) if self.held_out else None
        return adam.Descent(self.model, batches, self.learning_rate, run, held_out).descend(stage)


def _check_shards(tensors: list[Tensor]) -> None:
    shards = ranks.gathered((len(tensors[0]), [tuple(one.shape[1:]) for one in tensors]))
    shapes = [shape for rows, shape in shards if rows]
    if not shapes:
        raise ValueError("data has no rows on any rank. Give at least one of them some.")
    if any(shape != shapes[0] for shape in shapes):
        raise ValueError(f"The ranks' rows of data differ in shape: {shapes}. Give every rank the same columns.")


def _tensors(data: Any) -> list[Tensor] | None:
    """Return the data as tensors of equal length, or `None` if it is a source of batches."""
    parts = [data] if isinstance(data, Tensor) else data
    if isinstance(parts, tuple | list) and parts and all(isinstance(part, Tensor) for part in parts):
        lengths = [len(part) for part in parts]
        if (min(lengths) == 0 and not ranks.active()) or len(set(lengths)) > 1:
            raise ValueError(f"data's tensors must have the same number of rows, and at least one, not {lengths}.")
        return list(parts)
    if isinstance(data, tuple) or hasattr(data, "__array__") or not hasattr(data, "__iter__"):
        raise TypeError("data must be a tuple of tensors, such as (x, y), or a DataLoader. Use torch.as_tensor.")
    return None
