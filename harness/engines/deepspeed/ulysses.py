"""Ulysses sequence parallelism on a Transformers model, as DeepSpeed's tutorial sets it up."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
from torch.nn import functional

from harness.workload.models import widened

_NO_LABEL = -100


def register(model: Any, sp: int, micro_batch: int) -> Any:
    """Returns the `mpu` for the engine."""
    from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF

    model.set_attn_implementation("sdpa")  # it refuses the eager one
    return UlyssesSPAttentionHF.register_with_transformers(model, "sdpa", sp, micro_batch)


class SequencePart:
    """Is called as the model would be, and runs it on this rank's stretch of each row.

    The mean of the SP ranks' losses is that of the whole rows. The engine adds up their gradients.
    """

    def __init__(self, engine: Any, sp: int, sp_rank: int) -> None:
        self.engine, self.sp, self.sp_rank = engine, sp, sp_rank

    def __call__(self, input_ids: torch.Tensor, labels: torch.Tensor, **keywords: Any) -> SimpleNamespace:
        inputs, targets = input_ids[:, :-1], labels[:, 1:]
        padding = (0, -inputs.shape[1] % self.sp)  # at the end, where no token looks
        inputs = functional.pad(inputs, padding)
        positions = torch.arange(inputs.shape[1], device=inputs.device).expand_as(inputs)
        logits = self.engine(input_ids=self._own(inputs), position_ids=self._own(positions), **keywords).logits
        own_targets = self._own(functional.pad(targets, padding, value=_NO_LABEL))
        total = functional.cross_entropy(widened(logits).flatten(0, 1), own_targets.flatten(), reduction="sum")
        return SimpleNamespace(loss=total * self.sp / targets.numel())

    def _own(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.chunk(self.sp, dim=1)[self.sp_rank].contiguous()
