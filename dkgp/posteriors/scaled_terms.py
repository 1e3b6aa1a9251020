"""Sampled priors whose draws differ only in the variances of a sum's terms."""

from functools import cached_property

import torch
from torch import Tensor

from dkgp.kernels.evaluation import cross, diagonal
from dkgp.posteriors.sampled import SampledPriors, by_parameter


class ScaledTerms(SampledPriors):
    """Each term has one `raw_variance`, and the draws agree in all else. So one evaluation of it serves them all."""

    @property
    def is_batched(self) -> bool:
        return True

    @cached_property
    @torch.inference_mode(False)
    def _factors(self) -> Tensor:
        """The multiple `(k, terms)` of each term that each draw has."""
        values = by_parameter(self.draws, self.kernel, self.likelihood)
        return torch.cat([values[term.raw_variance] - term.raw_variance for term in self.kernel.kernels], 1).exp()

    def kernel_variances(self, x: Tensor) -> Tensor:
        return self._factors @ torch.cat([diagonal(term, x) for term in self.kernel.kernels], -2)

    def covariance(self, known: Tensor, query: Tensor) -> Tensor:
        each = torch.cat([cross(term, known, query) for term in self.kernel.kernels], -3)
        return (self._factors @ each.flatten(-2)).unflatten(-1, each.shape[-2:])
