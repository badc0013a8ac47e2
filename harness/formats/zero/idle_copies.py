"""Every stage that uses a tied layer has all of it, also the parameters that only another stage computes with.

Megatron's head has the position embeddings in this way. Such a copy never gets a gradient, and nothing reads it.
"""

from __future__ import annotations

from collections import defaultdict

from harness.formats.files.stored import CHUNK, loaded
from harness.formats.pipeline import TIED
from harness.formats.zero.tp_rank_state import TpRankState
from harness.state.names import MASTER


def drop_idle_copies(stages: list[TpRankState]) -> list[str]:
    """Where an earlier stage's copy has had a gradient. Returns which ones were dropped."""
    holders: dict[str, list[int]] = defaultdict(list)
    for number, stage in enumerate(stages):
        for name in stage.group_of:
            if name.startswith(f"{TIED}."):
                holders[name].append(number)
    dropped = []
    for name, (first, *later) in holders.items():
        idle = [number for number in later if not _has_had_a_gradient(stages[number], name)]
        for number in idle if idle and _has_had_a_gradient(stages[first], name) else ():
            _drop(stages[number], name)
            dropped.append(f"stage {number}'s copy of {name}")
    return dropped


def _has_had_a_gradient(stage: TpRankState, name: str) -> bool:
    states = (spans for key, spans in stage.spans.items() if key[0] == name and key[1] != MASTER)
    return any(
        loaded(span.values[start : start + CHUNK]).any()
        for spans in states
        for span in spans
        for start in range(0, len(span.values), CHUNK)
    )


def _drop(stage: TpRankState, name: str) -> None:
    del stage.group_of[name], stage.shapes[name]
    stage.spans = {key: spans for key, spans in stage.spans.items() if key[0] != name}
    stage.scalars = {key: value for key, value in stage.scalars.items() if key[0] != name}
    stage.loose = {key: value for key, value in stage.loose.items() if key[0] != name}
