"""muon-expert-groups: with Muon in the config, each group of experts keeps its own options.

DeepSpeed names every group of experts after its process group. For Muon it then sorts the experts into groups a second
time, by name, so all take the last group's options. Groups whose options differ are given different names in between.
"""

from __future__ import annotations

from typing import Any

from harness.errors import CheckpointError
from harness.fixes import coverage
from harness.fixes.patching import ENGINE, Fix, Wrapper, warn
from harness.optimizers.families.muon import MUON
from harness.scenario.parallelism import has_experts

_NAME = "muon-expert-groups"
_IS_REGROUPED = "_roundtrip_keeps_expert_groups_apart"


def _build_optimizer(upstream: Wrapper, engine: Any, groups: Any) -> Any:
    if not (engine.has_moe_layers and engine.optimizer_name() == MUON.lower()):
        return upstream(engine, groups)
    kinds = _kinds(groups)
    if len(kinds) < 2 or not coverage.covers(
        _NAME, coverage.unknown_parallelism(engine), "all experts take the last group's options"
    ):
        return upstream(engine, groups)
    # Groups that are alike still fall together, so that what DeepSpeed saved of them loads as before.
    renamed = [
        group | {"name": f"experts{kinds.index(_options(group))}"} if group.get("moe") else group for group in groups
    ]
    vars(engine)[_IS_REGROUPED] = True
    return upstream(engine, renamed)


def _load(upstream: Wrapper, engine: Any, *arguments: Any, **keywords: Any) -> Any:
    if _IS_REGROUPED not in vars(engine):
        return upstream(engine, *arguments, **keywords)
    before = len(_kinds(engine.basic_optimizer.param_groups))
    try:
        loaded = upstream(engine, *arguments, **keywords)
    except ValueError as error:
        if "number of parameter groups" not in str(error):
            raise
        raise CheckpointError(
            f"{error}. If it was saved without the fix {_NAME}, its experts are in one group: leave that fix out, or "
            "pass load_optimizer_states=False"
        ) from error
    if len(_kinds(engine.basic_optimizer.param_groups)) < before:
        warn(_NAME, "the checkpoint has given groups of experts the same options, as one saved without this fix does")
    return loaded


def _kinds(groups: list[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(_options(group) for group in groups if group.get("moe")))


def _options(group: dict[str, Any]) -> str:
    return repr(sorted((name, value) for name, value in group.items() if name not in ("params", "name")))


FIX = Fix(
    name=_NAME,
    wrong="With Muon in the config, all groups of experts silently take the last one's options, such as its rate.",
    remove_when="The engine no longer sorts the experts into groups by name once it has made Muon's groups.",
    can_matter=lambda scenario: scenario.uses(MUON) and has_experts(scenario),
    wraps=lambda: {f"{ENGINE}._configure_basic_optimizer": _build_optimizer, f"{ENGINE}.load_checkpoint": _load},
)
