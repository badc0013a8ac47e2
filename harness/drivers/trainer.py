"""The `trainer` front end: `transformers.Trainer` runs the loop, saves and resumes."""

from __future__ import annotations

from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

from harness.drivers import torch_settings
from harness.drivers.run import RankRun
from harness.engines.deepspeed.rank import DeepSpeedRank
from harness.stages import under_test


def train(run: RankRun[Any]) -> None:
    with under_test("Trainer.train"):
        trainer = _ScenarioTrainer(run)
        trainer.train(resume_from_checkpoint=run.resume_from and str(run.resume_from))


class _ScenarioTrainer(Trainer):
    """Only the data, the loss and an optimizer or scheduler that no config can describe are the scenario's."""

    def __init__(self, run: RankRun[Any]) -> None:
        self.run = run
        self.own_optimizer = run.engine.optimizer.client if run.phase.is_deepspeeds else run.engine.new_optimizer()
        super().__init__(model=run.engine.model, args=_arguments(run))
        self.model_accepts_loss_kwargs = False  # so that Trainer averages over the accumulation steps
        self.add_callback(_Recording(run, self))

    def get_train_dataloader(self) -> Any:
        batches = [
            {"columns": batch, "step": step} for step in self.run.steps for batch in self.run.micro_batches(step)
        ]
        return torch.utils.data.DataLoader(batches, batch_size=None, collate_fn=lambda batch: batch)  # type: ignore[arg-type]

    def compute_loss(self, model: Any, inputs: dict[str, Any], *arguments: Any, **keywords: Any) -> torch.Tensor:
        return self.run.loss(model, inputs["columns"], inputs["step"])

    def create_optimizer(self, *arguments: Any, **keywords: Any) -> Any:
        self.optimizer: Any = self.optimizer or self.own_optimizer
        return self.optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        spec, engine = self.run.scenario.scheduler, self.run.engine
        if spec and not spec.is_deepspeeds and self.lr_scheduler is None:  # type: ignore[has-type]
            # Trainer hands its own schedules the prepared optimizer. A script that adds another has its own in hand.
            own = self.optimizer if spec.type.startswith("transformers") else self.own_optimizer
            self.lr_scheduler = engine.torch_scheduler(optimizer or own)
        return super().create_scheduler(num_training_steps, optimizer)


class _Recording(TrainerCallback):
    def __init__(self, run: RankRun[Any], trainer: _ScenarioTrainer) -> None:
        self.run, self.trainer = run, trainer

    def on_train_begin(self, args: Any, state: Any, control: Any, **keywords: Any) -> None:
        engine, trainer = self.run.engine, self.trainer
        if self.run.phase.is_deepspeeds:
            engine.adopt(trainer.model_wrapped, outer_scheduler=trainer.lr_scheduler)
        else:
            engine.adopt(trainer.model_wrapped, trainer.own_optimizer, trainer.lr_scheduler)
            engine.steps = state.global_step
        self.run.recorder.watch()
        self.run.before_training()

    def on_step_end(self, args: Any, state: Any, control: Any, **keywords: Any) -> None:
        if not self.run.phase.is_deepspeeds:
            self.run.engine.steps = state.global_step
        self.run.after_step(state.global_step)
        control.should_save = state.global_step == self.run.save_step
        control.should_training_stop = state.global_step >= self.run.steps[-1]

    def on_save(self, args: Any, state: Any, control: Any, **keywords: Any) -> None:
        if state.global_step == self.run.save_step:
            self.run.after_saving()


def _arguments(run: RankRun[Any]) -> TrainingArguments:
    scenario, phase = run.scenario, run.phase
    settings: dict[str, Any] = {"max_steps": scenario.last_step}
    settings |= _of_deepspeed(run) if phase.is_deepspeeds else torch_settings.of_trainer(phase)
    return TrainingArguments(
        output_dir=str(run.paths.saves),
        use_cpu=run.device.type == "cpu",
        per_device_train_batch_size=scenario.rows // (phase.dp * phase.accumulate),
        gradient_accumulation_steps=phase.accumulate,
        max_grad_norm=scenario.clip_in(run.index),
        lr_scheduler_type="constant",
        bf16=scenario.precision == "bf16",
        fp16=scenario.precision == "fp16",
        ignore_data_skip=True,  # the data starts where the phase does
        save_strategy="no",
        logging_strategy="no",
        report_to=[],
        disable_tqdm=True,
        dataloader_pin_memory=False,
        **settings,
    )


def _of_deepspeed(run: RankRun[DeepSpeedRank]) -> dict[str, Any]:
    """Trainer insists that these agree with the config."""
    scenario, config = run.scenario, run.engine.config
    optimizer = config.get("optimizer", {}).get("params", {})
    schedule = config.get("scheduler", {}).get("params", {})
    first_lr = optimizer["lr"] if optimizer else run.engine.optimizer.client.param_groups[0]["lr"]
    peak = schedule.get("warmup_max_lr", "auto")
    if optimizer and peak != "auto":
        optimizer["lr"] = peak  # the schedule overrides it in any case
    beta1, beta2 = optimizer.get("betas", (0.9, 0.999))
    if "betas" in optimizer:
        optimizer["betas"] = [beta1, beta2]
    config.setdefault("fp16", {"enabled": False})  # or Transformers 4 casts the inputs of an fp32 run to fp16
    return {
        "deepspeed": config,
        "learning_rate": first_lr if peak == "auto" else peak,
        "adam_beta1": beta1,
        "adam_beta2": beta2,
        "adam_epsilon": optimizer.get("eps", 1e-8),
        "weight_decay": optimizer.get("weight_decay", 0.0),
        "warmup_steps": schedule.get("warmup_num_steps", 0),
        "max_steps": schedule.get("total_num_steps", scenario.last_step),
    }
