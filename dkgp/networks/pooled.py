"""A network of named inputs, such as a Hugging Face model, as a module from one tensor to rows of features."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import gpytorch
import torch
from torch import Tensor, nn

from dkgp._checks import listing
from dkgp.networks.inputs import arguments
from dkgp.networks.modules import precision

MASK, TOKENS = "attention_mask", "input_ids"
# The results that may hold the features, in order of preference.
_RESULTS = "sentence_embedding", "text_embeds", "image_embeds", "last_hidden_state", "logits"
# Rows go through the network in groups of like length, with about this many tokens in each.
_TOKENS_AT_ONCE = 2048


class Pooled(gpytorch.Module):
    """Calls a network on named inputs, and averages its result over each row's own tokens.

    It takes the inputs side by side, as `(n, length, width)`. Padding is moved to the end and cut short, so neither
    its side nor its length changes a row's features. As a GPyTorch module, it is rebuilt from a file around the
    caller's network.

    Args:
        network: The caller's network. Of a Hugging Face model with a head or a decoder, only the body runs.
        names: The names of its inputs.
        shapes: The shape of each at one position: `()` for an input `(n, length)`.
        are_whole: Which of them are integers.
    """

    # `dkgp.load` names objects by the caller's parameters, in which this wrapper does not appear.
    _wraps = "network"

    def __init__(
        self, network: nn.Module, names: Sequence[str], shapes: Sequence[Sequence[int]], are_whole: Sequence[bool]
    ) -> None:
        super().__init__()
        self.network, self.names, self.are_whole = network, list(names), list(are_whole)
        self.shapes = [list(shape) for shape in shapes]

    def forward(self, x: Tensor) -> Tensor:
        x = x.reshape(len(x), -1, sum(map(math.prod, self.shapes)))
        given, pad = self._inputs(x), getattr(getattr(self.network, "config", None), "pad_token_id", None)
        if MASK not in given and (TOKENS not in given or pad is None):
            return self._features(given)
        mask = given[MASK] != 0 if MASK in given else given[TOKENS].ne(pad)  # type: ignore[arg-type]
        x, mask = right_padded(x, mask)
        given = self._inputs(x)
        given.setdefault(MASK, mask.long())
        if TOKENS in given and pad is not None:
            given[TOKENS] = given[TOKENS].masked_fill(~mask, pad)
        lengths = (mask * torch.arange(1, 1 + mask.shape[1], device=x.device)).amax(1).clamp_min(1)
        lengths, order = lengths.sort(descending=True, stable=True)
        pieces, start, sizes = [], 0, lengths.tolist()
        while start < len(x):
            rows = order[start : start + max(1, _TOKENS_AT_ONCE // sizes[start])]
            pieces.append(self._features({name: value[rows, : sizes[start]] for name, value in given.items()}))
            start += len(rows)
        return torch.cat(pieces)[order.argsort()]

    def _inputs(self, x: Tensor) -> dict[str, Tensor]:
        dtypes = [torch.long if is_whole else precision(self.network) for is_whole in self.are_whole]
        return dict(zip(self.names, map(Tensor.to, apart(x, self.shapes), dtypes), strict=True))

    def _features(self, given: dict[str, Tensor]) -> Tensor:
        body = _body(self.network)
        try:
            args, keywords = arguments(body, given)
            output = body(*args, **keywords)
        except (RuntimeError, IndexError) as error:
            most = getattr(getattr(body, "config", None), "max_position_embeddings", math.inf)
            if TOKENS not in given or (length := given[TOKENS].shape[1]) <= most:
                raise
            raise ValueError(
                f"X has a row of {length:,} tokens, but network takes {most:,}. Tokenize with truncation=True."
            ) from error
        if isinstance(output, Mapping):
            if (name := next((name for name in _RESULTS if output.get(name) is not None), None)) is None:
                raise TypeError(f"its result has {listing(list(output))}, and none of {listing(_RESULTS)}")
            output = output[name]
        output = output[0] if isinstance(output, tuple) else output
        if not isinstance(output, Tensor):
            raise TypeError(f"its result is a {type(output).__name__}, and not a tensor or a dict of them")
        if output.ndim != 3:
            return output.flatten(2).mean(2) if output.ndim > 3 else output
        if MASK not in given or given[MASK].shape != output.shape[:2]:
            return output.mean(1)
        mask = given[MASK][..., None] != 0
        return output.where(mask, 0).sum(1) / mask.sum(1).clamp_min(1)


def apart(x: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """Split inputs that lie side by side, `(n, length, width)`, into one `(n, length, *shape)` for each shape."""
    parts = x.split([math.prod(shape) for shape in shapes], 2)
    return [part.reshape(*x.shape[:2], *shape) for part, shape in zip(parts, shapes, strict=True)]


def right_padded(x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Move each row of `x` `(n, length, width)` and its `mask` to start at its first token, and zero the padding."""
    places = (torch.arange(mask.shape[1], device=x.device) + mask.long().argmax(1, keepdim=True)) % mask.shape[1]
    mask = mask.gather(1, places)
    return x.take_along_dim(places[..., None], 1).where(mask[..., None], 0), mask


def unwrapped(network: nn.Module) -> nn.Module:
    """Return the caller's network."""
    return network.network if isinstance(network, Pooled) else network


def is_pretrained(network: nn.Module) -> bool:
    """Whether a network is a Hugging Face model that `from_pretrained` has loaded."""
    return bool(getattr(unwrapped(network), "name_or_path", None))


def _body(network: Any) -> nn.Module:
    """Return the part of a Hugging Face model that makes its hidden states, or any other network as it is."""
    if not hasattr(network, "main_input_name"):
        return network
    if hasattr(network, "peft_config") and hasattr(network, "get_base_model"):  # its adapters are in the model's layers
        if network.active_peft_config.is_prompt_learning:
            raise TypeError("prompt tuning adds tokens, so the features of a row's own are unknown; use LoRA")
        network = network.get_base_model()
    return network.get_encoder() if getattr(network.config, "is_encoder_decoder", False) else network.base_model
