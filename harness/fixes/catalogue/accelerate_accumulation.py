"""accelerate-accumulation: after a resume with another accumulation, the first step has all its micro-batches.

Accelerate steps whenever its count of micro-batches is a multiple of the accumulation, and loads that count as it was.
A process that the saving run did not have counts from zero, and so even steps at other times than the rest.
"""

from __future__ import annotations

from typing import Any

from harness.fixes.accelerate import notes
from harness.fixes.patching import Fix, Wrapper

_NAME = "accelerate-accumulation"


def _accumulation(*_: Any) -> int:
    from accelerate.state import GradientState

    return GradientState().num_steps


def _load(upstream: Wrapper, *arguments: Any, **keywords: Any) -> Any:
    attributes = upstream(*arguments, **keywords)
    saved = notes.read_note(_NAME, notes.named(upstream, arguments, keywords)["input_dir"])
    if saved not in (None, _accumulation()) and "step" in attributes:
        attributes["step"] = attributes["step"] // saved * _accumulation()
    return attributes


FIX = Fix(
    name=_NAME,
    wrong="load_state restores the count of micro-batches, so with another accumulation the first step comes early.",
    remove_when="Accelerate scales that count, or starts it again.",
    can_matter=lambda scenario: (
        scenario.frontend == "accelerate" and len({phase.accumulate for phase in scenario.phases}) > 1
    ),
    package="accelerate",
    tested=notes.TESTED,
    wraps_on_import={notes.SAVE: notes.noting(_NAME, _accumulation), notes.LOAD: _load},
)
