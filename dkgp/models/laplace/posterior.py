"""The posterior of a linearised network."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn

from dkgp import linalg
from dkgp._checks import as_float64
from dkgp.data.stream import Batch, read_like
from dkgp.models.laplace.evidence import Evidence, read_precisions
from dkgp.models.laplace.heads import Head, shown
from dkgp.models.laplace.linearization import Linearization
from dkgp.models.laplace.process import Linearized, Points
from dkgp.models.laplace.updates import Observed, Updated
from dkgp.networks import inputs
from dkgp.networks.tokens import Tokens
from dkgp.predictive import Posterior, Predictive, SamplePaths
from dkgp.predictive.limits import require_path_values, require_prediction
from dkgp.storage import Tolerance

_MIXED_PROBES = 6


class LaplacePosterior(Posterior):
    """The posterior of a linearised network. Its latent mean is the network's output, until `condition_on` moves it.

    `dkgp.linearize` builds it. x may also be a dict of tensors or a batch of graphs, if the data was. Sequences and
    images may differ in size from the data's. With a label for each token, the points are the tokens, and the sequences
    are a leading dimension.

    Args:
        linearization: The network, and the subset of its weights that is random.
        head: How observations follow from the outputs.
        evidence: The GGN, and the data's log likelihood.
        prior_precision: One number, or one for each tensor.
        factor: The scalar that multiplies the head's noise variance.
        structure: The name of the GGN's structure, such as `"kron"` for KFAC.
        skipped: The tensors that were left out because they are large and have no fast rule.
        steps: The observations that `condition_on` has added.

    Attributes:
        structure (str): The name of the GGN's structure.
        weight_names (list): The tensors that are random, in the order of `prior_precision`.
        skipped (list): The tensors that were left out.
        prior_precision (Tensor): One number, or one for each tensor.
    """

    @torch.inference_mode(False)
    def __init__(
        self,
        linearization: Linearization,
        head: Head,
        evidence: Evidence,
        prior_precision: Tensor,
        factor: Tensor,
        structure: str,
        skipped: Sequence[str] = (),
        steps: Sequence[Any] = (),
    ) -> None:
        own, self._evidence, self._fitted_head = linearization, evidence, head
        self.structure, self.skipped, self.weight_names = structure, list(skipped), list(own.sizes)
        self._linearization, self.prior_precision, self._factor = own, prior_precision, factor
        self._head = head.times(factor.detach())
        self.input_shape, self.device = inputs.tensors(own.example)[0].shape[1:], own.device
        single = own.n_outputs == 1 or head.has_one_label
        self._takes_gaps = head.is_classifier and not single
        self.output_shape = torch.Size([] if single else [own.n_outputs])
        self._functions = own.n_outputs if single else 1
        with torch.no_grad():
            weights = evidence.curvature.covariance(own, prior_precision.expand(len(own.sizes)), factor.item())
        process = Updated(Linearized(own, weights))
        for points, *others in steps:
            process = process.observe(Observed(Points(*points), *others))
        self._process, self.batch_shape = process, process.batch

    @property
    def noise_variance(self) -> Tensor:
        """The variance of the Gaussian noise: `()`, or `(c,)` for c outputs."""
        if (variance := self._head.constant_variance) is None:
            raise AttributeError("Only likelihood='gaussian' has a noise_variance.")
        return variance.reshape(self.output_shape)

    @property
    def log_likelihood(self) -> Tensor:
        """The log likelihood of the data, at the network's own weights."""
        return self._evidence.misfit.log_likelihood(self._factor)

    @cached_property
    def log_marginal_likelihood(self) -> Tensor:
        """The log evidence of the data that was linearised on. It has a gradient for any argument that had one."""
        with torch.inference_mode(False), torch.enable_grad():
            return self._evidence(self.prior_precision.expand(len(self.weight_names)), self._factor)

    def evidence(self, prior_precision: Any = None, noise_variance: Any = None) -> Tensor:
        """Return the log evidence at other values, with no pass over the data. It is differentiable in both.

        Args:
            prior_precision: One number, or one for each tensor. By default this posterior's.
            noise_variance: One number. Where outputs or rows differ in their noise, it is the mean over the outputs,
                and all change in proportion.
        """
        precisions = read_precisions(prior_precision, self.weight_names, self.device)
        factor = self._factor
        if noise_variance is not None:
            given = as_float64("noise_variance", noise_variance, self.device)
            if self._head.is_classifier or given.numel() != 1 or not 0 < given.item() < math.inf:
                raise ValueError("noise_variance must be one number above 0, and needs likelihood='gaussian'.")
            factor = factor.detach() * given.reshape(()) / self.noise_variance.mean()
        return self._evidence(self.prior_precision if precisions is None else precisions, factor)

    @property
    def curvature_share(self) -> float:
        """The share of the GGN's trace that low rank or inducing points have kept; otherwise 1."""
        curvature = self._evidence.curvature
        return 1 - curvature.missed / (curvature.missed + curvature.trace()) if curvature.missed else 1.0

    def condition_on(self, x: Any, y: Any, noise_variance: Any = None, *, weights: Any = None) -> Self:
        """Condition the linear model on k more rows, with the same prior. The network is not trained.

        Args:
            x: The rows' inputs, `(..., k, *input_shape)`; or a dict or graphs, as the data was.
            y: Their targets or class indices, `(..., k)` or `(..., k, c)`; or a label for each token, `(k, length)`.
            noise_variance: Their Gaussian noise variances, which broadcast against y. By default the model's own.
            weights: Positive multipliers `(k,)` of their log likelihoods.

        Returns:
            A new posterior, whose `batch_shape` includes the leading dimensions of x and y.
        """
        if isinstance(example := self._linearization.example, Tokens):
            x, y = read_like(x, example.sequences), as_float64("y", y, self.device)
            weights = None if weights is None else as_float64("weights", weights, self.device)
            if weights is not None and weights.shape != y.shape[:1]:
                raise ValueError(f"weights has shape {tuple(weights.shape)}. Give one number for each sequence.")
            x, y, weights, _ = Batch(x, y, weights).by_token(example.width)
            y = y if self.output_shape else y.squeeze(tuple(range(1, y.ndim)))
        return super().condition_on(x, y, noise_variance, weights=weights)

    def _points(self, x: Any) -> Any:
        example = self._linearization.example
        if isinstance(example, Tokens) and not isinstance(x, Tokens):
            tokens = self._linearization.every_token(sequences := read_like(x, example.sequences))
            return Points(tokens, (inputs.count(sequences),), tokens.length)
        if not isinstance(example, Tensor):
            return read_like(x, example)
        x, rank = self._tensor(x), len(self.input_shape)
        elastic = (rank > 1 or self._linearization.takes_tokens) and self._linearization.center is None
        if elastic and x.ndim == rank + 1 and x.shape[1:] != self.input_shape:
            try:
                with torch.no_grad():
                    if self._linearization.run(x[:1]).shape[1] == self._linearization.n_outputs:
                        return x
            except (RuntimeError, ValueError, IndexError):
                pass
        return super()._points(x) if rank else x

    def _tensor(self, x: Any) -> Tensor:
        return x.to(self.device) if isinstance(x, Tensor) else super()._tensor(x)  # images widen a chunk at a time

    def _flat(self, x: Any) -> Points:
        if not isinstance(x, Tensor):
            return x if isinstance(x, Points) else Points(x, (), inputs.count(x))
        *batch, size = x.shape[: (split := x.ndim - len(self.input_shape))]
        return Points(x.reshape(math.prod(batch) * size, *x.shape[split:]), tuple(batch), size)

    def _batch_and_count(self, x: Any) -> tuple[torch.Size, int]:
        points = self._flat(x)
        return linalg.broadcast(self.batch_shape, points.batch), points.size

    def _count(self, x: Any) -> int:
        """The number of points in all entries of the batch."""
        batch, count = self._batch_and_count(x)
        return batch.numel() * count

    def _moments(self, x: Points, joint: bool) -> tuple[Tensor, Tensor, Tensor | None]:
        count = self._linearization.n_outputs
        if not inputs.count(x.rows):
            empty = self._factor.new_zeros(*linalg.broadcast(self.batch_shape, x.batch), x.size, count)
            return empty, empty, empty.new_zeros(*empty.shape[:-2], x.size * count, x.size * count) if joint else None
        if not joint:
            return *self._process.moments(x), None
        covariance = self._process.covariance(x, x)
        variance = covariance.diagonal(dim1=-2, dim2=-1).clamp_min(1e-300)
        covariance = covariance.diagonal_scatter(variance, 0, -2, -1)
        return self._process.mean(x), variance.unflatten(-1, (-1, count)), covariance

    def _predict(self, x: Any, joint: bool, latent: bool) -> Predictive[Tensor]:
        points, head = self._flat(x), self._head
        outputs, sampled = (
            self._linearization.n_outputs,
            head.is_classifier and head.has_one_label and head.link == "sample",
        )
        require_prediction(self._count(x), outputs * (4 + 2 * outputs * sampled), self.device)
        function = head.latent(*self._moments(points, joint))
        return function if latent else head.predictive(function, self._process, points)

    def _mean(self, x: Any) -> Tensor:
        if self._head.is_classifier or not inputs.count((points := self._flat(x)).rows):
            return self._predict(x, False, False).mean
        return shown(self._head.in_units(self._process.mean(points)))

    def _condition_on(self, x: Any, y: Tensor, noise: Tensor | None, weights: Tensor) -> Self:
        process = self._head.observe(self._process, self._flat(inputs.each(Tensor.clone, x)), y, noise, weights)
        updated = copy.copy(self)
        updated._process, updated.batch_shape = process, process.batch
        return updated

    def _sample_paths(self, n: int, generator: torch.Generator) -> SamplePaths:
        paths = self._process.paths(n, generator)

        def values(x: Any) -> Tensor:
            if not inputs.count((points := self._flat(x)).rows):
                return (empty := shown(self._moments(points, False)[0])).expand(n, *empty.shape)
            require_path_values(n, self._count(x) * self._linearization.n_outputs, self.device)
            return shown(self._head.in_units(paths(points).movedim(-1, 0)))

        return SamplePaths(values, 0.0)

    def _arguments(self) -> dict[str, Any]:
        return {
            "linearization": self._linearization,
            "head": self._fitted_head,
            "evidence": self._evidence,
            "prior_precision": self.prior_precision.detach(),
            "factor": self._factor.detach(),
            "structure": self.structure,
            "skipped": self.skipped,
            "steps": self._process.steps,
        }

    @property
    def _given_modules(self) -> dict[str, nn.Module]:
        """The caller's network, in which `dkgp.save` looks for frozen weights."""
        return {"network": self._linearization.thawed()} if self._linearization.frozen else {}

    def _probe_inputs(self) -> Any:
        """The saved rows, and mixtures that take each entry from one of them, so that any codes stay valid."""
        if not isinstance(rows := self._linearization.example, Tensor):
            return rows
        picks = torch.rand(_MIXED_PROBES, *rows.shape[1:], generator=torch.Generator().manual_seed(0)) < 0.5
        probes = torch.cat([rows, torch.where(picks.to(rows.device), rows[0], rows[-1])])
        return probes[self._linearization.run(probes).isfinite().all(1)]

    def _probe_scale(self, saved: dict[str, Any]) -> Tensor:
        """The size of the network's outputs in the caller's units; for classes, how far logits move probabilities."""
        size = self._linearization.outputs(saved["x"]).abs().max()
        size = size * (saved["std"].square() if self._head.is_classifier else self._head.scale.abs())
        return torch.stack([size.expand_as(saved["std"]), size + 2 * saved["std"]])  # rounding can flip a ReLU's slope

    def _misfit(self, saved: dict[str, Any], tolerance: Tolerance) -> float:
        """The means are the network's own outputs. No solve magnifies their rounding, so they are held closer."""
        return super()._misfit(saved, replace(tolerance, of_std=tolerance.of_std / 10))
