"""Internal: a mean and a deep kernel that many tasks share, and their training on the tasks' summed evidence."""

from dkgp._state.imports import lazy

lazy(__name__)
