"""The errors and warnings that dkgp raises, for callers who catch or filter them."""

__all__ = ["AccuracyWarning", "DataWarning", "DistributedError", "ExhaustedError", "ModelFileError", "TooLargeError"]


class AccuracyWarning(UserWarning):
    """A result is less accurate than it looks. The message gives the accuracy reached."""


class DataWarning(UserWarning):
    """The data was used, but in a way that the caller should know about."""


class DistributedError(RuntimeError):
    """Another rank (process) of a distributed fit has failed, or cannot be reached."""


class ExhaustedError(ValueError):
    """An optimiser's space or pool has too few untried points left."""


class ModelFileError(ValueError):
    """A file is not a whole dkgp model that this release can read, or not a checkpoint of this run."""


class TooLargeError(MemoryError, ValueError):
    """A request needs more memory than is free. The message says what to lower, and the model is unchanged."""
