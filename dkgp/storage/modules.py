"""The parts of a torch module that a file keeps: tensors, children, and GPyTorch's priors."""

import copy
from functools import partial
from typing import Any

import gpytorch
import torch
from torch import Tensor, nn

from dkgp.exceptions import ModelFileError
from dkgp.storage import frozen
from dkgp.storage.registry import BY_CLASS, BY_NAME
from dkgp.storage.third_party import FUNCTIONS

# The options of the kernels' base classes, which a subclass may pass on without naming them.
KERNEL_OPTIONS = "columns", "ard_num_dims"


def can_be_supplied(value: object) -> bool:
    """Return whether `load` may be given this object again, though it is no module. Its class opts in."""
    return getattr(type(value), "_can_be_supplied", False)


def can_rebuild(module: nn.Module) -> bool:
    """Return whether the registry alone can rebuild this module. If not, the caller supplies it again on loading.

    A kernel that holds the caller's network can be rebuilt around it, and so can a model around the caller's
    likelihood. A `torch.nn` container, or a kernel with an unknown prior or constraint, is supplied again as a whole.
    """
    if type(module) not in BY_CLASS or module._forward_hooks or module._forward_pre_hooks:
        return False
    if any(prior_target(module, name) is None for name in getattr(module, "_priors", {})):
        return False
    for transform in (getattr(module, name, None) for name in ("_transform", "_inv_transform")):
        if transform is not None and not isinstance(transform, nn.Module) and transform not in FUNCTIONS.values():
            return False
    holds_kernels = isinstance(module, nn.ModuleList) and all(isinstance(c, gpytorch.kernels.Kernel) for c in module)
    accessories = gpytorch.priors.Prior | gpytorch.constraints.Interval
    whole = not (isinstance(module, gpytorch.Module) or holds_kernels)
    children = (child for name, child in module.named_children() if name != "likelihood")
    return all(can_rebuild(child) for child in children if whole or isinstance(child, accessories))


def prior_target(module: Any, name: str) -> str | None:
    """Return the attribute that a GPyTorch prior is on, or `None` if it is on some other function of the module."""
    value = module._priors[name][1](module)
    constrained = [raw.removeprefix("raw_") for raw in module._parameters]
    candidates = [name.removesuffix("_prior"), *constrained, *module._parameters]
    matches = (c for c in candidates if isinstance(own := getattr(module, c, None), Tensor) and own.equal(value))
    return next(matches, None)


def read_attribute(name: str, module: nn.Module) -> Tensor:
    """Return a module's attribute. It is a prior's closure which, unlike a lambda, can be pickled."""
    return getattr(module, name)


def write_attribute(name: str, module: nn.Module, value: Tensor) -> None:
    """Set a module's parameter. It is a prior's setting closure."""
    module.initialize(**{name: value})  # type: ignore[operator]


def attach_prior(module: gpytorch.Module, name: str, prior: gpytorch.priors.Prior, target: str) -> None:
    """Put a GPyTorch prior on an attribute of a module."""
    module.register_prior(name, prior, partial(read_attribute, target), partial(write_attribute, target))


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return a module's parameters and buffers, without those of its children."""
    return {name: value for name, value in (module._parameters | module._buffers).items() if value is not None}


def all_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and buffers of a module and its children by dotted name, except uninitialised lazy ones."""
    named = dict(module.named_parameters()) | dict(module.named_buffers())
    return {name: value for name, value in named.items() if not nn.parameter.is_lazy(value)}


def network_precisions(module: nn.Module) -> set[torch.dtype]:
    """Return the dtypes of a module's weights, leaving out hyperparameters, which are computed with in float64."""
    layers = (part for part in module.modules() if not isinstance(part, gpytorch.Module))
    return {weight.dtype for part in layers for weight in part.parameters(False) if weight.is_floating_point()}


def set_tensor(module: nn.Module, name: str, value: Tensor) -> None:
    """Give a module a saved parameter or buffer, whatever shape and precision it had before."""
    current = module._parameters.get(name)
    if current is not None:
        current.data = value.data  # the object stays, so tied weights stay tied
        current.requires_grad_(value.requires_grad)
    elif name in module._buffers:
        module._buffers[name] = value
    else:
        module.register_buffer(name, value)


def find_supplied(
    path: list[str], supplied: dict[str, Any], class_name: str, is_module: bool, lacks_frozen: bool
) -> tuple[str, Any]:
    """Return the keyword of `load` that holds the object at a path, and that object.

    The keyword may be the whole path, its ending (`network` for `kernel__network`), or its beginning.
    """
    keys: list[tuple[str, list[str]]] = [("__".join(path[start:]), []) for start in range(len(path))]
    keys += [("__".join(path[:stop]), path[stop:]) for stop in range(len(path) - 1, 0, -1)]
    for key, rest in keys:
        if key in supplied:
            if not is_module and can_be_supplied(supplied[key]):
                return key, supplied[key]
            if not is_module:
                raise ModelFileError(f"{key}= must be an instance of {class_name}, not {supplied[key]!r}.")
            try:
                return key, supplied[key].get_submodule(".".join(rest))
            except (AttributeError, TypeError):
                raise ModelFileError(
                    f"{key}= must be a torch module like the one that was saved, with a {class_name} at "
                    f"{'__'.join(path)}, but it is {supplied[key]!r}. Pass an instance of it."
                ) from None
    if lacks_frozen:
        raise ModelFileError(
            f"This model was saved without the frozen weights of its {class_name}. Supply one that has them, and it "
            f"will get the others from the file: dkgp.load(path, {'__'.join(path)}=...)."
        )
    raise ModelFileError(
        f"This model holds a {class_name} with code that a file cannot hold. Supply one like it, and it will get "
        f"any weights from the file: dkgp.load(path, {'__'.join(path)}={class_name}(...))."
    )


def _wrapped_as_fitted(module: nn.Module, tensors: dict[str, Tensor]) -> nn.Module:
    """Put back the `Standardized` wrappers that a fit gives GPyTorch's kernels in a sum or product with dkgp's."""
    for name, part in list(module.named_modules()):
        units = [tensors.get(f"{name}.{leaf}") for leaf in ("center", "scale", "variance")]
        if isinstance(part, gpytorch.kernels.Kernel) and not hasattr(part, "center") and None not in units:
            parent, _, leaf = name.rpartition(".")
            setattr(module.get_submodule(parent), leaf, BY_NAME["Standardized"].cls(part, *units))
    return module


def refill(
    template: nn.Module, tensors: dict[str, Tensor], training: bool, key: str, left_out: dict[str, list[Any]] | None
) -> nn.Module:
    """Return a copy of the caller's module with the saved tensors in it. It keeps its own for those `left_out`."""
    module = _wrapped_as_fitted(copy.deepcopy(template), tensors).train(training)
    present = all_tensors(module)
    tensors = tensors | frozen.checked(present, left_out or {}, key)
    for name in sorted(present.keys() | tensors.keys()):
        parent, _, leaf = name.rpartition(".")
        try:
            owner = module.get_submodule(parent)
        except AttributeError:
            owner = module
        shapes = [tuple(side[name].shape) if name in side else "nothing" for side in (present, tensors)]
        resizable = getattr(owner, "_takes_saved_shapes", False) and hasattr(owner, leaf) and name in tensors
        if shapes[0] != shapes[1] and not resizable:
            raise ModelFileError(
                f"{key}= does not match the saved model: at {name!r} it has {shapes[0]}, and the file has "
                f"{shapes[1]}. Supply an object built like the original."
            )
        set_tensor(owner, leaf, tensors[name])
    return module
