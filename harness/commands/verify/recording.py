"""What was seen of one run of the script, and what comparing two runs finds."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from harness.drivers.script.journal import Joined, RankStart, Update
from harness.results import Difference
from harness.state import names


@dataclass
class RankRecording:
    joined: Joined
    start: RankStart
    updates: list[Update]  # from the first of its process

    @property
    def compared(self) -> list[Update]:
        return [update for update in self.updates if update.step > self.start.step]


@dataclass
class Recording:
    folder: Path  # holds the whole state at the start
    ranks: list[RankRecording]
    saved_files: list[str] = field(default_factory=list)  # that were taken for the save
    later_files: list[str] = field(default_factory=list)  # saved in the compared steps

    @property
    def out(self) -> Path:
        return self.folder / "out"

    @cached_property
    def trained(self) -> set[str]:
        return {name for rank in self.ranks for name, states in rank.start.state.items() if names.MASTER in states}

    @cached_property
    def trained_models(self) -> set[str]:
        """As `side_model` names them."""
        return {"", *map(side_model, self.trained)}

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
    update: int | None = None  # its position among the compared ones, if only the state after it differs


@dataclass
class CheckOutcome:
    """Of one check."""

    elements: int = 0
    parting: Parting | None = None
    not_compared: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    unproved: str = ""  # why it is no pass, though nothing parts


def shared_positions(first: Recording, resumed: Recording) -> range:
    """Of the compared updates that every rank of both runs made."""
    return range(min(len(rank.compared) for run in (first, resumed) for rank in run.ranks))


def counterparts(first: Recording, resumed: Recording, position: int) -> list[tuple[Update, Update]]:
    """For each resumed rank, the update that is due and the one it made. At another layout, rank 0's is due."""
    return [
        (first.ranks[rank if first.layout == resumed.layout else 0].compared[position], own.compared[position])
        for rank, own in enumerate(resumed.ranks)
    ]


def side_model(name: str) -> str:
    """The model that a parameter belongs to. Empty for the main one."""
    model, separator, _ = name.removeprefix("<extra state of ").partition(names.SIDE_MODEL)
    return model if separator else ""


def on_ranks(ranks: Collection[int], everyone: int) -> str:
    """Such as " on rank 1". Empty where it holds for all."""
    if not ranks or len(ranks) == everyone:
        return ""
    return f" on rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, sorted(ranks)))}"
