"""Internal: isolation from process-wide state, such as grad mode, autocast and the global random generator."""

from typing import TYPE_CHECKING

from dkgp._state.imports import lazy

if TYPE_CHECKING:
    from dkgp._state.generators import generator_from, generator_or_fresh, seed_from, standard_normal
    from dkgp._state.gradients import differentiating, frozen
    from dkgp._state.redirection import redirected, run_seeded, seeded
    from dkgp._state.streams import own_generator, random_state, restore_random_state
    from dkgp._state.threads import lock_of, locked, set_for_block, shared

lazy(
    __name__,
    {
        "generators": "generator_from generator_or_fresh seed_from standard_normal",
        "gradients": "differentiating frozen",
        "redirection": "redirected run_seeded seeded",
        "streams": "own_generator random_state restore_random_state",
        "threads": "lock_of locked set_for_block shared",
    },
)

__all__ = [
    "differentiating",
    "frozen",
    "generator_from",
    "generator_or_fresh",
    "lock_of",
    "locked",
    "own_generator",
    "random_state",
    "redirected",
    "restore_random_state",
    "run_seeded",
    "seed_from",
    "seeded",
    "set_for_block",
    "shared",
    "standard_normal",
]
