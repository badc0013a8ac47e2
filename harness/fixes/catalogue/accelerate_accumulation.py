"""accelerate-accumulation: after a resume with another accumulation, the first step has all its micro-batches.

Accelerate steps whenever its count of micro-batches is a multiple of the accumulation, and loads that count as it was.
A process that the saving run did not have counts from zero, and so even steps at other times than the rest.
"""

from __future__ import annotations

from typing import Any

from harness.fixes.accelerate import notes
from harness.fixes.patching import Fix, Wrapper

_NAME = "accelerate-accumulation"
# Until the first micro-batch: the count that was loaded, and the accumulation that it was counted under.
_loaded: dict[str, int] = {}


def _note(*_: Any) -> int:
    from accelerate.state import GradientState

    return _loaded.get("accumulation") or GradientState().num_steps


def _load(upstream: Wrapper, *arguments: Any, **keywords: Any) -> Any:
    attributes = upstream(*arguments, **keywords)
    _loaded.clear()
    saved = notes.read_note(_NAME, notes.named(upstream, arguments, keywords)["input_dir"])
    if saved and "step" in attributes:
        _loaded.update(count=attributes["step"], accumulation=saved)
    return attributes


def _count(upstream: Wrapper, accelerator: Any, *arguments: Any, **keywords: Any) -> Any:
    """Not at the load, since a script may set its accumulation, or the count, after that."""
    if _loaded:
        count, saved, now = _loaded["count"], _loaded["accumulation"], accelerator.gradient_state.num_steps
        if accelerator.step == count and saved != now and count % now:
            accelerator.step = count // saved * now
        _loaded.clear()
    return upstream(accelerator, *arguments, **keywords)


FIX = Fix(
    name=_NAME,
    wrong="load_state restores the count of micro-batches, so with another accumulation the first step comes early.",
    remove_when="Accelerate scales that count, or starts it again.",
    can_matter=lambda scenario: (
        scenario.frontend == "accelerate" and len({phase.accumulate for phase in scenario.phases}) > 1
    ),
    package="accelerate",
    tested=notes.TESTED,
    only_around=(notes.SAVE, notes.LOAD),
    wraps_on_import={
        notes.SAVE: notes.noting(_NAME, _note),
        notes.LOAD: _load,
        "accelerate.accelerator:Accelerator._do_sync": _count,
    },
)
