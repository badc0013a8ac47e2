"""Short stand-ins for a batch, a random generator or a state, by which two runs can be compared."""

from __future__ import annotations

import dataclasses
import math
import pickle
import random
from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy
import torch
import xxhash

from harness.drivers.script import journal
from harness.drivers.script.journal import Digests
from harness.engines.torch.shards import is_distributed, local_part
from harness.errors import HarnessError
from harness.state import names
from harness.state.digests import Digest
from harness.state.large import digest_of
from harness.state.pieces import Piece
from harness.state.values import Unreadable, leaves

_MOST_SAMPLES = 4096  # a first dimension that is longer counts tokens or nodes
_FINGERPRINT_ELEMENTS = 64
_DEEPEST_INPUT = 6


def tensors_in(value: Any) -> dict[str, torch.Tensor]:
    """Those in a model's arguments or in its result, by their places.

    Objects are opened only if there is none outside them: one beside the batch may lead to any part of the script.
    """
    return dict(_tensors_in(value, opens_objects=False)) or dict(_tensors_in(value, opens_objects=True))


def _tensors_in(value: Any, opens_objects: bool, path: str = "", depth: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield path, local_part(value) if is_distributed(value) and value.grad_fn is None else value
    elif depth < _DEEPEST_INPUT:
        if dataclasses.is_dataclass(value) and not isinstance(value, Mapping | type):
            value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        elif opens_objects and not callable(value) and not isinstance(value, Mapping | list | tuple | ModuleType):
            value = getattr(value, "__dict__", None)
        if isinstance(value, Mapping | list | tuple):
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from _tensors_in(item, opens_objects, f"{path}.{key}", depth + 1)


def of_inputs(inputs: dict[str, torch.Tensor]) -> str:
    return _hashed(repr([(path, _of_tensor(inputs[path])) for path in sorted(inputs)]).encode())


def of_samples(inputs: dict[str, torch.Tensor]) -> tuple[list[str], list[int]]:
    """A digest for each row of the input that best stands for the samples, and the shape of a row."""
    batched = {path: tensor for path, tensor in inputs.items() if not tensor.is_nested and tensor.ndim}
    chosen = next((path for path in batched if path.endswith("input_ids")), next(iter(batched), None))
    if chosen is None or len(batched[chosen]) > _MOST_SAMPLES:
        return [], []
    rows = batched[chosen].detach().to_dense().cpu()
    return [_of_tensor(row) for row in rows], list(rows.shape[1:])


def of_generators() -> dict[str, str]:
    states = {
        journal.CPU_GENERATOR: of_cpu_generator(),
        journal.PYTHON_GENERATOR: _hashed(repr(random.getstate()).encode()),
        journal.NUMPY_GENERATOR: _hashed(pickle.dumps(numpy.random.get_state(legacy=False))),
    }
    if torch.cuda.is_initialized():
        states[journal.CUDA_GENERATOR] = _hashed(torch.cuda.get_rng_state().numpy().tobytes())
    return states


def of_cpu_generator() -> str:
    return _hashed(torch.get_rng_state().numpy().tobytes())


def of_state(pieces: Iterable[Piece]) -> Digests:
    digests: Digests = {}
    for piece in pieces:
        (name, state), value = piece.key, piece.value
        states = digests.setdefault(name, {})
        if state in states:
            raise HarnessError(f"two things in one process are both known as {name} {state}")
        states[state] = _stand_in(value) if isinstance(value, torch.Tensor) else value
    return digests


def of_weights(pieces: Iterable[Piece]) -> str:
    return _hashed(repr([_of_tensor(piece.value) for piece in pieces if piece.key[1] == names.MASTER]).encode())


def unreadable(pieces: Iterable[Piece]) -> list[str]:
    return [
        f"{' '.join(piece.key)}: {leaf} cannot be read"
        for piece in pieces
        for leaf in leaves(piece.value)
        if isinstance(leaf, Unreadable)
    ]


def fingerprint(pieces: Iterable[Piece]) -> str:
    """Cheap enough for every step. It only serves to say which step's weights a resume began with."""
    masters = (piece.value.reshape(-1) for piece in pieces if piece.key[1] == names.MASTER)
    ends = [torch.cat([own[:_FINGERPRINT_ELEMENTS], own[-_FINGERPRINT_ELEMENTS:]]).cpu() for own in masters]
    return _of_tensor(torch.cat(ends)) if ends else ""


def norm_and_rounding(gradients: list[torch.Tensor]) -> tuple[float, float]:
    norms = [torch.linalg.vector_norm(own.to_dense().abs(), dtype=torch.float64).item() for own in gradients]
    return math.hypot(*norms), max((torch.finfo(own.dtype).eps for own in gradients), default=0.0)


def _stand_in(tensor: torch.Tensor) -> Any:
    if tensor.ndim == 0 and not tensor.is_complex():
        return tensor.item()
    digest = digest_of(tensor)
    return {"elements": tensor.numel(), "digest": _shortened(digest), "has_nan": digest.has_nan}


def _of_tensor(tensor: torch.Tensor) -> str:
    dense = tensor.detach().values() if tensor.is_nested else tensor.detach().to_dense()
    return _shortened(digest_of(dense))


def _shortened(digest: Digest) -> str:
    return _hashed(f"{digest.shape}{digest.content}".encode())


def _hashed(content: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(content)
