"""muon-momentum: with `save_muon_momentum_buffer_in_memory`, the step uses the momentum that was loaded.

ZeRO-3 then reads the momentum from a table of its own, which a load leaves pointing at the fresh zeros.
"""

from __future__ import annotations

from typing import Any

from harness.fixes.partitions import MOMENTUM
from harness.fixes.patching import ENGINE, Fix, Wrapper


def _adopt_loaded_momentum(upstream: Wrapper, engine: Any, *arguments: Any, **keywords: Any) -> Any:
    result = upstream(engine, *arguments, **keywords)
    optimizer = engine.optimizer
    for index, in_use in getattr(optimizer, "muon_momentum_buffer_partitioned_groups_flat", {}).items():
        state = optimizer.optimizer.state[optimizer.fp32_partitioned_groups_flat[index]]
        if state.get(MOMENTUM, in_use) is not in_use:
            in_use.data = state[MOMENTUM].data.to(in_use.device)
            state[MOMENTUM] = in_use
    return result


FIX = Fix(
    name="muon-momentum",
    wrong="With save_muon_momentum_buffer_in_memory, ZeRO-3 loads Muon's momentum and then steps from zeros.",
    remove_when="ZeRO-3's loaders update its table of momenta.",
    wraps={f"{ENGINE}.load_checkpoint": _adopt_loaded_momentum},
)
