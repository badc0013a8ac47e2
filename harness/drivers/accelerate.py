"""The `accelerate` front end."""

from __future__ import annotations

from typing import Any

from accelerate import Accelerator, DataLoaderConfiguration, DeepSpeedPlugin, PartialState
from accelerate.utils import DummyOptim, DummyScheduler

from harness.drivers.run import RankRun
from harness.stages import under_test


def train(run: RankRun) -> None:
    with under_test("initialising"):
        # Accelerator(cpu=True) would silently train without DeepSpeed.
        PartialState(cpu=run.device.type == "cpu")
        # Where only an object can stand for the config's optimizer, the scheduler must tick as beside that: once.
        ticks_once = run.engine.has_torch_scheduler and not run.scenario.prepares_scheduler
        accelerator = Accelerator(
            deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=run.engine.config, zero3_init_flag=False),
            gradient_accumulation_steps=run.phase.accumulate,
            dataloader_config=DataLoaderConfiguration(split_batches=ticks_once),
        )
        optimizer = _optimizer(run)
        engine, optimizer, scheduler = accelerator.prepare(run.engine.model, optimizer, _scheduler(run, optimizer))
    run.engine.adopt(engine, outer_scheduler=scheduler)
    run.recorder.watch()
    if run.resume_from:
        run.before_loading()
        with under_test("loading"):
            accelerator.load_state(str(run.resume_from), **run.engine.load_keywords())
    run.before_training()
    for step in run.steps:
        with under_test(f"step {step}"):
            for batch in run.micro_batches(step):
                with accelerator.accumulate(engine):
                    accelerator.backward(run.loss(engine, batch, step))
                    optimizer.step()
                    if scheduler is not None:
                        scheduler.step()
                    optimizer.zero_grad()
        run.after_step(step)
        if step == run.save_step:
            with under_test("saving"):
                accelerator.save_state(str(run.paths.saves))
            run.after_saving()


def _optimizer(run: RankRun) -> Any:
    setup = run.engine.optimizer
    return setup.client or DummyOptim(setup.parameters, lr=run.engine.config["optimizer"]["params"]["lr"])


def _scheduler(run: RankRun, optimizer: Any) -> Any:
    if "scheduler" in run.engine.config:
        return DummyScheduler(optimizer)
    if not run.engine.has_torch_scheduler:
        return None
    if isinstance(optimizer, DummyOptim):
        return DummyScheduler(optimizer, lr_scheduler_callable=run.engine.torch_scheduler)
    return run.engine.torch_scheduler(optimizer)
