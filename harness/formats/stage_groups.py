"""Each stage of a pipeline has groups of its own. Those with the same options and schedule are one group."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

from harness.formats.group_lists import Origin, for_groups
from harness.formats.zero import agreement
from harness.state.values import plain


class JoinedGroups(NamedTuple):
    origins: list[Origin]  # of each joined group
    numbers: list[list[int]]  # for each stage, the joined groups that its own have become
    descriptions: list[str]  # of each joined group. Two groups of one stage stay apart, even if they are alike


def schedule_of(stage: dict[str, Any], groups: list[int]) -> Any:
    """What the scheduler in a stage's model file keeps, if only those groups are left."""
    return agreement.readable(for_groups(stage.get("lr_scheduler") or {}, groups))


def join_groups(stages: list[dict[str, Any]], groups_by_stage: list[list[dict[str, Any]]]) -> JoinedGroups:
    origins: dict[tuple[str, int], Origin] = {}
    order: list[tuple[str, int]] = []
    by_stage: list[list[tuple[str, int]]] = []
    for stage, groups in enumerate(groups_by_stage):
        seen, own = Counter[str](), []
        for position, options in enumerate(agreement.options_in({"param_groups": groups})):
            text = repr(plain([sorted(options.items()), schedule_of(stages[stage], [position])]))
            own.append((text, seen[text]))
            seen[text] += 1
        for position, group in enumerate(own):
            if group not in origins:
                origins[group] = (stage, position)
                later = [order.index(other) for other in own[position + 1 :] if other in order]
                order.insert(min(later, default=len(order)), group)
        by_stage.append(own)
    numbers = [[order.index(group) for group in own] for own in by_stage]
    return JoinedGroups([origins[group] for group in order], numbers, [text for text, _ in order])
