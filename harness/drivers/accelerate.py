"""The `accelerate` front end."""

from __future__ import annotations

from typing import Any, NamedTuple

from accelerate import Accelerator, DataLoaderConfiguration, DeepSpeedPlugin, PartialState
from accelerate.utils import DistributedDataParallelKwargs, DummyOptim, DummyScheduler

from harness.drivers import torch_settings
from harness.drivers.run import RankRun
from harness.engines.deepspeed.rank import DeepSpeedRank
from harness.engines.torch.rank import TorchRank
from harness.stages import under_test


class _Prepared(NamedTuple):
    accelerator: Accelerator
    model: Any
    optimizer: Any
    scheduler: Any


def train(run: RankRun[Any]) -> None:
    is_deepspeeds = run.phase.is_deepspeeds
    with under_test("initialising"):
        # Accelerator(cpu=True) would silently train without DeepSpeed.
        PartialState(cpu=run.device.type == "cpu")
        accelerator, model, optimizer, scheduler = _prepare_deepspeed(run) if is_deepspeeds else _prepare_torch(run)
    run.recorder.watch()
    if run.resume_from:
        run.before_loading()
        with under_test("loading"):
            accelerator.load_state(str(run.resume_from), **(run.engine.load_keywords() if is_deepspeeds else {}))
    run.before_training()
    for step in run.steps:
        with under_test(f"step {step}"):
            for batch in run.micro_batches(step):
                with accelerator.accumulate(model):
                    accelerator.backward(run.loss(model, batch, step))
                    if not is_deepspeeds and run.engine.clip and accelerator.sync_gradients:
                        run.engine.note_norm(accelerator.clip_grad_norm_(model.parameters(), run.engine.clip))
                    optimizer.step()
                    if scheduler is not None:
                        scheduler.step()
                    optimizer.zero_grad()
        run.after_step(step)
        if step == run.save_step:
            with under_test("saving"):
                accelerator.save_state(str(run.paths.saves))
            run.after_saving()


def _accelerator(run: RankRun[Any], **settings: Any) -> Accelerator:
    # Where only an object can stand for the config's optimizer, the scheduler must tick as beside that: once.
    spec = run.scenario.scheduler
    ticks_once = spec is not None and not spec.is_deepspeeds and not run.scenario.prepares_scheduler
    return Accelerator(
        gradient_accumulation_steps=run.phase.accumulate,
        dataloader_config=DataLoaderConfiguration(split_batches=ticks_once),
        **settings,
    )


def _prepare_torch(run: RankRun[TorchRank]) -> _Prepared:
    engine = run.engine
    accelerator = _accelerator(
        run,
        mixed_precision="bf16" if run.scenario.precision == "bf16" else "no",
        kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)],
        **torch_settings.of_accelerator(run.phase),
    )
    optimizer = engine.new_optimizer()
    prepared = _Prepared(accelerator, *accelerator.prepare(engine.model, optimizer, engine.torch_scheduler(optimizer)))
    engine.adopt(prepared.model, optimizer, prepared.scheduler)
    return prepared


def _prepare_deepspeed(run: RankRun[DeepSpeedRank]) -> _Prepared:
    plugin = DeepSpeedPlugin(hf_ds_config=run.engine.config, zero3_init_flag=False)
    accelerator, optimizer = _accelerator(run, deepspeed_plugin=plugin), _optimizer(run)
    prepared = _Prepared(accelerator, *accelerator.prepare(run.engine.model, optimizer, _scheduler(run, optimizer)))
    run.engine.adopt(prepared.model, outer_scheduler=prepared.scheduler)
    return prepared


def _optimizer(run: RankRun[DeepSpeedRank]) -> Any:
    setup = run.engine.optimizer
    return setup.client or DummyOptim(setup.parameters, lr=run.engine.config["optimizer"]["params"]["lr"])


def _scheduler(run: RankRun[DeepSpeedRank], optimizer: Any) -> Any:
    if "scheduler" in run.engine.config:
        return DummyScheduler(optimizer)
    if not run.engine.has_torch_scheduler:
        return None
    if isinstance(optimizer, DummyOptim):
        return DummyScheduler(optimizer, lr_scheduler_callable=run.engine.torch_scheduler)
    return run.engine.torch_scheduler(optimizer)
