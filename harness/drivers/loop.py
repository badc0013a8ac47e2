"""A hand-written training loop, which is what `frontend: deepspeed` means."""

from __future__ import annotations

import functools
from typing import Any

from harness.drivers.run import RankRun
from harness.engines.engine import Engine
from harness.stages import under_test


def train(run: RankRun[Any]) -> None:
    engine: Engine = run.engine
    with under_test("initialising"):
        engine.build()
    run.recorder.watch()
    if run.resume_from:
        run.before_loading()
        older = run.paths.link_to_older
        with under_test("loading"):
            engine.load(run.resume_from, older.name if older else None)
    run.before_training()
    for step in run.steps:
        with under_test(f"step {step}"):
            engine.step(run.micro_batches(step), functools.partial(run.loss, step=step))
        run.after_step(step)
        if step == run.save_step:
            with under_test("saving"):
                engine.save(run.paths.saves)
            run.after_saving()
