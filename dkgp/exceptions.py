"""The errors and warnings that dkgp raises, for callers who catch or filter them."""

__all__ = ["AccuracyWarning", "DataWarning", "ModelFileError", "TooLargeError"]


class AccuracyWarning(UserWarning):
    """A result is less accurate than it looks. The message gives the accuracy reached."""


class DataWarning(UserWarning):
    """The data was used, but in a way that the caller should know about."""


class ModelFileError(ValueError):
    """A file is not a whole dkgp model that this release can read."""


class TooLargeError(MemoryError, ValueError):
    """A request needs more memory than is free. Nothing was allocated for it."""
