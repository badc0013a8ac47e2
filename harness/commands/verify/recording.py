"""What was seen of one run of the script, and what comparing two runs finds."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from harness.drivers.script.journal import Joined, Start, Update
from harness.results import Difference


@dataclass
class RankRecording:
    joined: Joined
    start: Start
    updates: list[Update]  # from the first of its process

    @property
    def compared(self) -> list[Update]:
        return [update for update in self.updates if update.step > self.start.step]


@dataclass
class Recording:
    folder: Path  # holds the whole state at the start
    ranks: list[RankRecording]
    later_files: list[str] = field(default_factory=list)  # saved in the compared steps

    @property
    def layout(self) -> str:
        return self.ranks[0].joined.layout

    @property
    def saved_step(self) -> int:
        return self.ranks[0].start.step

    @property
    def last_step(self) -> int:
        return self.ranks[0].updates[-1].step


@dataclass
class Parting:
    """The first thing in which the resumed run differs."""

    step: int
    cause: str
    differences: list[Difference]
    may_be_noise: bool = False  # a script that does not repeat itself would show it too
    is_about_rates: bool = False


@dataclass
class Outcome:
    """Of one check."""

    elements: int = 0
    parting: Parting | None = None
    not_compared: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def on_ranks(ranks: Collection[int], everyone: int) -> str:
    """Such as " on rank 1". Empty where it holds for all."""
    if not ranks or len(ranks) == everyone:
        return ""
    return f" on rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, sorted(ranks)))}"
