"""A copy of a live run's whole state, on any engine."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from harness.engines.crossing_scripts import compare_scripts
from harness.engines.deepspeed.equivalence import compare_states
from harness.engines.torch.capture import TorchCapture, unwrapped
from harness.errors import InputError
from harness.results import Comparison
from harness.state import names
from harness.state.pieces import assemble
from harness.state.snapshot import Snapshot


def take(engine: Any, optimizer: Any, scheduler: Any) -> Snapshot:
    """A DeepSpeed engine comes alone. A model comes with its optimizer and its scheduler, or with lists of them."""
    if hasattr(engine, "zero_optimization_stage") or not isinstance(engine, torch.nn.Module) or optimizer is None:
        from harness.engines.deepspeed import capture

        if optimizer is not None or scheduler is not None:
            raise InputError("give a DeepSpeed engine alone, or a torch.nn.Module with its optimizer")
        return capture.snapshot(engine)
    rank = dist.get_rank() if dist.is_initialized() else 0
    own = [
        piece._replace(value=piece.value.to("cpu", copy=True)) if isinstance(piece.value, torch.Tensor) else piece
        for piece in TorchCapture(rank, {"": unwrapped(engine)}, _listed(optimizer), _listed(scheduler)).state()
    ]
    by_rank: list[Any] = [own]
    if dist.is_initialized():
        by_rank = [None] * dist.get_world_size()
        dist.all_gather_object(by_rank, own)
    return assemble(piece for pieces in by_rank for piece in pieces)


def compare(expected: Snapshot, actual: Snapshot) -> Comparison:
    are_deepspeeds = {any(owner == names.ENGINE for owner, _ in state.values) for state in (expected, actual)}
    comparison = compare_states(expected, actual) if len(are_deepspeeds) == 1 else compare_scripts(expected, actual)
    comparison.not_compared += dict.fromkeys([*expected.left_out, *actual.left_out])
    return comparison


def _listed(given: Any) -> list[Any]:
    if given is None:
        return []
    return list(given) if isinstance(given, list | tuple) else [given]
