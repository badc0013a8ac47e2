"""The rows that a Transformers model trains on, for each task: its inputs and its labels.

Every row has as many labels as the others, and no padding. A loss is a mean over one rank's labels, so the global
gradient would otherwise depend on the layout.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

Rows = tuple[torch.Tensor, torch.Tensor]

_TOKENS_PER_ROW = 7
_MASKED_PER_ROW = 2
_NO_LABEL = -100
_IMAGE_SIZE = 64  # leaves a ResNet's last BatchNorm more than one value for each row
_SPECIAL_TOKENS = ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id")


def progressions(rows: int, vocab: int, generator: torch.Generator) -> torch.Tensor:
    """Arithmetic progressions of tokens: a model can learn them."""
    start, stride = (torch.randint(high, (rows, 1), generator=generator) for high in (vocab, 5))
    return (start + (stride + 1) * torch.arange(_TOKENS_PER_ROW)) % vocab


def _token_ids(config: Any, name: str) -> list[int]:
    """Those that the config has under `name`, and that are in its vocabulary."""
    given = getattr(config, name, None)
    listed = given if isinstance(given, list | tuple) else [given]
    return [token for token in listed if isinstance(token, int) and 0 <= token < config.vocab_size]


def _ordinary_tokens(config: Any) -> torch.Tensor:
    text = config.get_text_config()
    is_ordinary = torch.ones(text.vocab_size, dtype=torch.bool)
    is_ordinary[[token for name in _SPECIAL_TOKENS for token in _token_ids(text, name)]] = False
    return is_ordinary.nonzero().flatten()


def _sentences(config: Any, rows: int, generator: torch.Generator) -> torch.Tensor:
    ordinary = _ordinary_tokens(config)
    return ordinary[progressions(rows, len(ordinary), generator)]


def _causal_lm(config: Any, rows: int, generator: torch.Generator) -> Rows:
    tokens = progressions(rows, config.get_text_config().vocab_size, generator)
    return tokens, tokens


def _masked_lm(config: Any, rows: int, generator: torch.Generator) -> Rows:
    tokens = _sentences(config, rows, generator)
    is_masked = torch.rand(tokens.shape, generator=generator).argsort(1) < _MASKED_PER_ROW
    mask_token = _ordinary_tokens(config)[-1]  # only a tokenizer knows the real one
    return tokens.masked_fill(is_masked, mask_token), tokens.masked_fill(~is_masked, _NO_LABEL)


def _seq2seq(config: Any, rows: int, generator: torch.Generator) -> Rows:
    tokens = _sentences(config, rows, generator)
    return tokens, tokens.flip(1)


def _classification(config: Any, rows: int, generator: torch.Generator) -> Rows:
    tokens = _sentences(config, rows, generator)
    if ends := _token_ids(config.get_text_config(), "eos_token_id"):
        tokens[:, -1] = ends[0]  # BART and T5 read the class off this token
    return tokens, _labels(config, rows, generator)


def _image_classification(config: Any, rows: int, generator: torch.Generator) -> Rows:
    vision = getattr(config, "vision_config", config)
    size = getattr(vision, "image_size", None) or _IMAGE_SIZE
    sides = size if isinstance(size, list | tuple) else (size, size)
    channels = getattr(vision, "num_channels", 3)
    # Each image has a colour of its own, or pooling would leave them all alike.
    colours = torch.randn(rows, channels, 1, 1, generator=generator)
    pixels = colours + torch.randn(rows, channels, *sides, generator=generator)
    return pixels, _labels(config, rows, generator)


def _labels(config: Any, rows: int, generator: torch.Generator) -> torch.Tensor:
    if config.problem_type == "regression" or config.num_labels == 1:
        return torch.randn(rows, config.num_labels, generator=generator)
    classes = torch.randint(config.num_labels, (rows,), generator=generator)
    if config.problem_type == "multi_label_classification":
        return functional.one_hot(classes, config.num_labels).float()
    return classes


BY_TASK: dict[str, Callable[[Any, int, torch.Generator], Rows]] = {
    "causal-lm": _causal_lm,
    "masked-lm": _masked_lm,
    "seq2seq": _seq2seq,
    "classification": _classification,
    "image-classification": _image_classification,
}
