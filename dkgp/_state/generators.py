"""Explicit random generators, from the forms in which callers give them."""

from numbers import Integral

import numpy as np
import torch


def generator_or_fresh(generator: torch.Generator | None) -> torch.Generator:
    """The given generator, or a new one seeded by the operating system. Never torch's global one."""
    if generator is None:
        generator = torch.Generator()
        generator.seed()
    elif not isinstance(generator, torch.Generator):
        raise TypeError(
            f"generator must be a torch.Generator or None, not {type(generator).__name__}. "
            "For a seed, pass torch.Generator().manual_seed(seed)."
        )
    return generator


def standard_normal(*shape: int, like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Normal draws with the dtype and device of `like`, from a generator on any device."""
    return torch.randn(shape, dtype=like.dtype, device=generator.device, generator=generator).to(like.device)


def seed_from(name: str, random_state: object) -> int:
    """A seed from a whole number or from a generator of NumPy's or torch's. `None` gives a fresh one."""
    if random_state is None:
        return generator_or_fresh(None).initial_seed() % 2**63
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31))
    if isinstance(random_state, np.random.Generator):
        return int(random_state.integers(2**63))
    if isinstance(random_state, torch.Generator):
        return int(torch.randint(2**62, (), generator=random_state, device=random_state.device))
    if isinstance(random_state, Integral) and 0 <= int(random_state) < 2**64:
        return int(random_state)
    raise ValueError(f"{name} must be None, a whole number from 0 up, or a random generator, not {random_state!r}.")


def generator_from(name: str, random_state: object) -> torch.Generator:
    """A `torch.Generator`, seeded from a `random_state` argument."""
    return torch.Generator().manual_seed(seed_from(name, random_state))
