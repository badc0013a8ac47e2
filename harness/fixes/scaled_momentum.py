"""Part of muon-clip: a stock fp16 run's momentum holds the loss scale, and the fix's gradients do not.

Loaded as it is, it would outweigh new gradients for hundreds of steps. Its type gives it away, since the fix keeps
momentum in fp32.
"""

from __future__ import annotations

from typing import Any

import torch

from harness.fixes import coverage, partitions
from harness.fixes.partitions import MOMENTUM
from harness.fixes.patching import Wrapper, warn
from harness.scenario.settings import offloads_optimizer

_SAVED_SCALE = "_roundtrip_scale_of_fp16_momentum"


def note_fp16_momentum(muon: Any, scale: float | None) -> None:
    """`scale` is None where the load restores the loss scaler whole."""
    vars(muon)[_SAVED_SCALE] = scale


def load_muon(upstream: Wrapper, self: Any, state_dict: dict[str, Any]) -> Any:
    momenta = (state.get(MOMENTUM) for state in state_dict["state"].values())
    if any(momentum is not None and momentum.dtype == torch.float16 for momentum in momenta):
        note_fp16_momentum(self, None)
    return upstream(self, state_dict)


def _muon_masters(engine: Any) -> list[torch.Tensor]:
    groups = engine.basic_optimizer.param_groups
    return [master.tensor for master in partitions.masters(engine.optimizer) if groups[master.group].get("use_muon")]


def load_engine(upstream: Wrapper, engine: Any, *arguments: Any, **keywords: Any) -> Any:
    muon = engine.basic_optimizer
    notes = {} if muon is None else vars(muon)
    notes.pop(_SAVED_SCALE, None)
    path, client_state = upstream(engine, *arguments, **keywords)
    if _SAVED_SCALE not in notes:
        return path, client_state
    scale = notes.pop(_SAVED_SCALE) or getattr(engine.optimizer, "loss_scale", 1)
    is_scaled = scale != 1 and not offloads_optimizer(client_state["ds_config"])  # stock unscales when it offloads
    if is_scaled and engine.zero_optimization() and not coverage.unknown_around_muon(engine.optimizer):
        momenta = [state[MOMENTUM] for state in map(muon.state.get, _muon_masters(engine)) if state]
        for momentum in momenta:
            momentum.div_(scale)
        if any(momentum.any() for momentum in momenta):
            warn("muon-clip", f"Muon's momentum was saved without the fix, and is divided by its loss scale, {scale}")
    return path, client_state
