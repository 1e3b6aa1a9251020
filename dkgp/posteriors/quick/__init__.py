"""Internal: one row's mean and variance in NumPy, for the commonest posteriors.

A prediction in torch takes over a hundred operations, and for one row their overhead is nearly all of its time. A quick
form has worked out all that does not depend on the row. It equals its posterior to rounding, and has no gradients.
"""

from dkgp.posteriors.quick.forms import predict_row

__all__ = ["predict_row"]
