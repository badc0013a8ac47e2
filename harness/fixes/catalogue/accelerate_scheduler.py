"""accelerate-scheduler: a prepared scheduler keeps its pace when the number of processes changes."""

from __future__ import annotations

from harness.fixes.accelerate import notes, pace
from harness.fixes.patching import Fix

FIX = Fix(
    name=pace.FIX,
    wrong="A prepared scheduler ticks once for each process, so resuming on another number of them changes the rate.",
    remove_when="Accelerate saves how often a scheduler ticks in a step.",
    can_matter=lambda scenario: scenario.prepares_scheduler and len({phase.ranks for phase in scenario.phases}) > 1,
    package="accelerate",
    tested=notes.TESTED,
    only_around=(notes.SAVE, notes.LOAD),
    wraps_on_import={
        notes.SAVE: notes.noting(pace.FIX, pace.note_of),
        notes.LOAD: pace.load,
        "accelerate.scheduler:AcceleratedScheduler.step": pace.step,
    },
)
