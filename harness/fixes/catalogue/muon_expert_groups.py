"""muon-expert-groups: with Muon in the config, each group of experts keeps its own options.

DeepSpeed names every group of experts after its process group. For Muon it then sorts the experts into groups a second
time, by name, so all take the last group's options. Groups whose options differ are given different names in between.
"""

from __future__ import annotations

from typing import Any

from harness.fixes import coverage
from harness.fixes.patching import ENGINE, Fix, Wrapper
from harness.optimizers.families.muon import MUON
from harness.scenario.parallelism import has_experts


def _build_optimizer(upstream: Wrapper, engine: Any, groups: Any) -> Any:
    if not (engine.has_moe_layers and engine.optimizer_name() == MUON.lower()):
        return upstream(engine, groups)
    kinds = list(dict.fromkeys(_options(group) for group in groups if group.get("moe")))
    if len(kinds) < 2 or not coverage.covers(
        "muon-expert-groups", coverage.unknown_parallelism(engine), "all experts take the last group's options"
    ):
        return upstream(engine, groups)
    # Groups that are alike still fall together, so that what DeepSpeed saved of them loads as before.
    renamed = [
        group | {"name": f"experts{kinds.index(_options(group))}"} if group.get("moe") else group for group in groups
    ]
    return upstream(engine, renamed)


def _options(group: dict[str, Any]) -> str:
    return repr(sorted((name, value) for name, value in group.items() if name not in ("params", "name")))


FIX = Fix(
    name="muon-expert-groups",
    wrong="With Muon in the config, all groups of experts silently take the last one's options, such as its rate.",
    remove_when="The engine no longer sorts the experts into groups by name once it has made Muon's groups.",
    can_matter=lambda scenario: scenario.uses(MUON) and has_experts(scenario),
    wraps=lambda: {f"{ENGINE}._configure_basic_optimizer": _build_optimizer},
)
