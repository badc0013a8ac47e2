"""Trainer and Accelerate go on from their own folders on another number of ranks."""

import os
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from plain_training import ADAMW, Model, batch, config, on_ranks, warnings_of_fixes, weights
from torch.utils.data import StackDataset

import harness.fixes

PRELOAD = ("transformers.trainer", "accelerate")


def draws():
    """Each rank's next random number."""
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, torch.rand(()).item())
    return values


class Drawing(Model):
    def forward(self, inputs, labels):
        self.drawn.append(draws())
        return super().forward(inputs, labels)


def by_trainer(folder, stage, accumulate=1):
    from transformers import Trainer, TrainingArguments
    from transformers.trainer_utils import get_last_checkpoint

    settings = config(stage, None, 1.0, accumulate, train_micro_batch_size_per_gpu="auto", fp16={"enabled": False})
    short_run = {"learning_rate": 0.01, "max_steps": 4, "save_steps": 2, "gradient_accumulation_steps": accumulate}
    short_run |= {"use_cpu": True, "report_to": [], "disable_tqdm": True}
    data = {key: torch.cat([batch(step)[key] for step in range(8)]) for key in ("inputs", "labels")}
    model = Drawing(seed=stage)
    model.drawn = []
    os.chdir(folder)
    with warnings_of_fixes() as warned:
        harness.fixes.apply()
        rows_per_device = 24 // int(os.environ["WORLD_SIZE"])
        arguments = TrainingArguments(
            "run", deepspeed=settings, per_device_train_batch_size=rows_per_device, **short_run
        )
        trainer = Trainer(model, arguments, train_dataset=StackDataset(**data))
        trainer.train(resume_from_checkpoint=Path("run").exists() and get_last_checkpoint("run"))
    return weights(model), model.drawn, warned


@pytest.fixture(scope="module")
def uninterrupted(session, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainer")
    return folder, on_ranks(session, by_trainer, folder, 2, preload=PRELOAD)


@pytest.fixture
def stopped(uninterrupted, tmp_path):
    shutil.copytree(uninterrupted[0] / "run" / "checkpoint-2", tmp_path / "run" / "checkpoint-2")
    return tmp_path


@pytest.mark.parametrize("ranks", [3, pytest.param(1, marks=pytest.mark.nightly)])
def test_trainer_goes_on_with_its_data_and_its_generators(session, uninterrupted, stopped, ranks):
    expected, drawn, _ = uninterrupted[1]
    resumed, drawn_since, warned = on_ranks(session, by_trainer, stopped, 3, ranks=ranks, preload=PRELOAD)
    assert (resumed - expected).abs().max() < 1e-5
    assert drawn_since == [[first] * ranks for first, _ in drawn[2:]]
    assert warned == []


@pytest.mark.nightly
def test_trainer_is_warned_that_another_batch_moves_its_place_in_the_data(session, stopped):
    _, _, (warning,) = on_ranks(session, by_trainer, stopped, 2, accumulate=2, ranks=1, preload=PRELOAD)
    assert "a step had 24 rows when the run was saved and has 48 now" in warning


def one_step(accelerator, engine):
    accumulate, number = engine.gradient_accumulation_steps(), engine.global_steps
    for part in range(accumulate):
        with accelerator.accumulate(engine):
            rows = batch(number, dist.get_rank() * accumulate + part, dist.get_world_size() * accumulate)
            accelerator.backward(engine(**rows)["loss"])
    engine.module.drawn = draws()


def by_accelerate(folder, stage, accumulate, steps_after_the_save, has_own_seed=False):
    from accelerate import Accelerator, DeepSpeedPlugin, PartialState
    from accelerate.utils import DummyOptim

    PartialState(cpu=True)
    model = Model(seed=stage)
    if has_own_seed:
        torch.manual_seed(dist.get_rank())
    harness.fixes.apply()
    accelerator = Accelerator(
        deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config(stage, ADAMW, accumulate=accumulate))
    )
    engine, _ = accelerator.prepare(model, DummyOptim(model.parameters()))
    if (saved := folder / "saved").exists():
        accelerator.load_state(str(saved))
    one_step(accelerator, engine)
    accelerator.save_state(str(saved))
    for _ in range(steps_after_the_save):
        one_step(accelerator, engine)
    return weights(model), model.drawn


def test_accelerate_goes_on_with_its_generators_and_whole_steps(session, tmp_path):
    expected, (drawn, _) = on_ranks(session, by_accelerate, tmp_path, 2, 1, 1, preload=PRELOAD)
    resumed, drawn_since = on_ranks(session, by_accelerate, tmp_path, 3, 2, 0, ranks=3, preload=PRELOAD)
    assert (resumed - expected).abs().max() < 1e-5
    assert drawn_since == [drawn] * 3


@pytest.mark.nightly
def test_a_new_rank_with_a_seed_of_its_own_does_not_draw_as_an_old_one(session, tmp_path):
    _, (drawn,) = on_ranks(session, by_accelerate, tmp_path, 2, 1, 1, True, ranks=1, preload=PRELOAD)
    _, (old, new) = on_ranks(session, by_accelerate, tmp_path, 2, 1, 0, True, preload=PRELOAD)
    assert old == drawn != new
