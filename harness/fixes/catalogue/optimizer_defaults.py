"""optimizer-defaults: the engine's optimizer has the `defaults` that a scheduler may read.

Transformers' polynomial schedule, and its cosine with a `min_lr`, measure their floor against the rate there.
"""

from __future__ import annotations

from typing import Any

from harness.fixes import coverage
from harness.fixes.patching import ENGINE, Fix, Wrapper


def _configure(upstream: Wrapper, engine: Any, *arguments: Any, **keywords: Any) -> None:
    upstream(engine, *arguments, **keywords)
    own = engine.basic_optimizer
    if not coverage.unknown_class(own, coverage.MUON_OPTIMIZER):
        own.defaults.setdefault("lr", own.param_groups[0]["lr"])
    if hasattr(own, "defaults") and not hasattr(engine.optimizer, "defaults"):
        engine.optimizer.defaults = own.defaults


FIX = Fix(
    name="optimizer-defaults",
    wrong="ZeRO's wrappers have no defaults and Muon no default rate, so Transformers' polynomial schedule crashes.",
    remove_when="DeepSpeed's wrappers pass defaults on, and its Muon has a rate there.",
    can_matter=lambda scenario: scenario.scheduler is not None and scenario.scheduler.is_imported,
    wraps=lambda: {f"{ENGINE}._configure_optimizer": _configure},
)
