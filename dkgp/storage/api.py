"""`save` and `load`, and their counterparts for checkpoints."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from dkgp._checks import check_choice, listing, trusting
from dkgp._state import lock_of, seeded
from dkgp._warnings import warn
from dkgp.exceptions import ModelFileError, TooLargeError
from dkgp.storage import file, frozen, limits
from dkgp.storage.reader import Reader
from dkgp.storage.registry import BY_CLASS
from dkgp.storage.writer import Writer

_ALTERED = "It is not as dkgp wrote it. Restore it from a copy"
_CHANGED = "Check that your own classes and modules are as they were when it was saved"


def save(model: Any, path: str | os.PathLike[str], *, include_frozen: bool = True) -> None:
    """Write an estimator, a posterior or an optimiser to one file. If that fails, any earlier file stays whole.

    The file holds the training rows, since a GP predicts from them. dkgp's classes, the usual ones of GPyTorch and
    `torch.nn`, and those decorated with `dkgp.register` are saved completely. Of any other module only the weights are
    saved, and of any other solver nothing. A warning then says how to supply it to `load`.

    Args:
        model: The estimator (fitted or not), posterior or `bo.Optimizer`.
        path: The file to write, in a folder that exists. An existing file is replaced.
        include_frozen: `False` leaves out the frozen weights of your network, such as the base under LoRA adapters.
            `load` then needs `network=`, and checks that its frozen weights are the same.

    Raises:
        TypeError: The model holds a value that a file cannot, such as a lambda.
        ValueError: The model is beyond the limits of the format, or has no frozen weights to leave out.
    """
    if not _is_model(type(model)):
        swapped = isinstance(model, str | os.PathLike)
        hint = " The model comes first, and then the path." if swapped else " Save a pipeline with joblib."
        hint = " Save its attribute `optimizer`." if isinstance(model, dict) and "optimizer" in model else hint
        raise TypeError(f"model must be a dkgp estimator, posterior or optimiser, not a {type(model).__name__}.{hint}")
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a file name, not a {type(path).__name__}.")
    check_choice("include_frozen", include_frozen, [True, False])
    with lock_of(model):  # held while writing too, so that an older state never replaces a newer one
        writer = Writer([] if include_frozen else frozen.bases_of(model))
        with torch.no_grad():
            document = writer.encode(model, [])
        if writer.foreign:
            # One keyword also serves every path that ends with it.
            own = {k: v for k, v in writer.foreign.items() if not any(k.endswith(f"__{end}") for end in writer.foreign)}
            wanted = ", ".join(f"{key}={name}(...)" for key, name in own.items())
            message = "The file holds only the weights of your own modules, and no code (see dkgp.register)."
            warn(f"{message} Open it with dkgp.load(path, {wanted}).", UserWarning)
        file.write(path, document, writer.tensors)


def load(path: str | os.PathLike[str], **supplied: Any) -> Any:
    """Read a file that `save` wrote, onto the CPU. No code in the file is run.

    Args:
        path: The file.
        **supplied: Objects of your own unregistered classes, by their parameter's path: `kernel=MyKernel()`,
            `likelihood=MyLikelihood()`, `inference=MySolver()`, or `kernel__network=MyNet()`, which `network=`
            abbreviates. They are copied, and the copies of modules get their weights from the file, except for any
            frozen ones that it leaves out.

    Returns:
        The estimator, posterior or optimiser that was saved.

    Raises:
        ModelFileError: The file is truncated, altered, not dkgp's, from a newer format, or too large for this
            machine; or a class of yours is neither imported nor supplied, or does not reproduce the saved predictions;
            or a network's frozen weights are not those that the file leaves out.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a file name, not a {type(path).__name__}.")
    with torch.inference_mode(False), torch.no_grad(), seeded(0):  # constructors draw their first weights
        document, tensors = file.read(path)
        with _rebuilding(path, reader := Reader(tensors, supplied)):
            if document["type"] == "checkpoint":
                raise ModelFileError(
                    f"{path} is a checkpoint, not a model. To go on from it, fit again with the option checkpoint=path."
                )
            with trusting():  # the probe of a file from 0.1.0 may lie between two task codes
                model = reader.decode(document)
            if not _is_model(type(model)):
                raise TypeError(f"the file holds a {type(model).__name__}, and no model")
    if unused := sorted(supplied.keys() - reader.used):
        raise TypeError(f"The model in {path} has no use for {listing(unused)}. Call load without it.")
    return model


def write_checkpoint(path: str | os.PathLike[str], state: dict[str, Any]) -> None:
    """Write a dict of plain values and tensors, as safely as a model."""
    writer = Writer()
    with torch.no_grad():
        file.write(path, {"type": "checkpoint", "state": writer.encode(state, [])}, writer.tensors)


def read_checkpoint(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read what `write_checkpoint` wrote, onto the CPU."""
    document, tensors = file.read(path)
    with _rebuilding(path, reader := Reader(tensors, {})):
        if document["type"] != "checkpoint":
            raise ModelFileError(f"{path} is a saved model, not a checkpoint.")
        return dict(reader.decode(document["state"]))


def _is_model(cls: type) -> bool:
    return cls in BY_CLASS and hasattr(cls, "_to_state")


@contextmanager
def _rebuilding(path: object, reader: Reader) -> Iterator[None]:
    """Turn any failure into a `ModelFileError`. An edited file can pass any value to any registered constructor."""
    try:
        yield
    except ModelFileError:
        raise
    except (TooLargeError, ImportError) as error:
        raise ModelFileError(f"The model in {path} cannot be opened here. {error}") from error
    except Exception as error:
        cause = _CHANGED if reader.has_own_code else _ALTERED
        raise ModelFileError(f"The model in {path} cannot be rebuilt ({limits.brief(error)}). {cause}.") from error
