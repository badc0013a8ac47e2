"""accelerate-data-order: after `load_state`, a shuffled loader goes on with the order of the run that saved."""

from __future__ import annotations

from harness.fixes.accelerate import loaders, notes, order
from harness.fixes.patching import Fix

FIX = Fix(
    name=order.FIX,
    wrong="load_state restores neither a prepared loader's epoch nor its generator, so the data order starts again.",
    link="https://github.com/huggingface/accelerate/issues/3996",
    remove_when="Accelerate saves each loader's epoch and its sampler's generator.",
    can_matter=lambda scenario: False,  # the harness supplies a scenario's batches
    package="accelerate",
    tested=notes.TESTED,
    only_around=(notes.SAVE, notes.LOAD),
    wraps_on_import={
        notes.SAVE: notes.noting(order.FIX, order.note_of),
        notes.LOAD: order.load,
    }
    | {f"{loader}.__iter__": order.iterate for loader in loaders.CLASSES},
)
