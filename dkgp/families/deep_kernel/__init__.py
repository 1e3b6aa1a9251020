"""Deep kernel learning (Wilson et al. 2016): train a network under a light GP, then solve a GP on its features."""

from dkgp.families.deep_kernel.family import DeepKernelLearning

__all__ = ["DeepKernelLearning"]
