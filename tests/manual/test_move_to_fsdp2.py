"""The guide to moving a Trainer run is followed as it is printed, and the losses of its runs are compared."""

import json
import shutil

import pytest

import harness

from .pages import blocks_of
from .reader import Reader

PAGE = "docs/guides/move-to-fsdp2.md"
RESUME = "torchrun --nproc-per-node 2 train.py fsdp2 {out} {checkpoint}"
pytestmark = pytest.mark.nightly


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    followed = Reader(tmp_path_factory.mktemp("guide"))
    followed.follow(blocks_of(PAGE))
    return followed


def losses(reader, run):
    state = json.loads((reader.folder / run / "checkpoint-9/trainer_state.json").read_text())
    return [entry["loss"] for entry in state["log_history"]]


def is_uninterrupted(reader, run):
    return losses(reader, run) == pytest.approx(losses(reader, "first"), rel=1e-5)


def test_the_run_goes_on_under_fsdp2_and_back_with_the_uninterrupted_losses(reader):
    assert len(losses(reader, "first")) == 9
    assert is_uninterrupted(reader, "second")
    assert is_uninterrupted(reader, "third")
    saved = {path.name for path in (reader.folder / "second/checkpoint-9/optimizer_0").iterdir()}
    assert saved == {".metadata", "__0_0.distcp", "__1_0.distcp"}


def test_without_the_optimizers_state_the_losses_differ(reader):
    bare = shutil.copytree(reader.folder / "moved/checkpoint-3", reader.folder / "bare/checkpoint-3")
    shutil.rmtree(bare / "optimizer_0")
    reader.type(RESUME.format(out="forgetful", checkpoint=bare))
    assert losses(reader, "forgetful")[:4] == pytest.approx(losses(reader, "first")[:4], rel=1e-5)
    assert not is_uninterrupted(reader, "forgetful")


def test_trainers_default_takes_whole_files(reader):
    script = reader.folder / "train.py"
    (reader.folder / "full.py").write_text(script.read_text().replace(', "state_dict_type": "SHARDED_STATE_DICT"', ""))
    reader.type("roundtrip convert first/checkpoint-3 whole/checkpoint-3 --to dcp --keys trainer-full")
    reader.type(RESUME.format(out="full", checkpoint="whole/checkpoint-3").replace("train.py", "full.py"))
    assert is_uninterrupted(reader, "full")
    assert (reader.folder / "full/checkpoint-9/optimizer.bin").is_file()
    reader.type("roundtrip diff full/checkpoint-9 first/checkpoint-9 --within 1e-3")


def edited(reader, name, old, new):
    script = (reader.folder / "train.py").read_text()
    assert script.count(old) == 1
    (reader.folder / f"{name}.py").write_text(script.replace(old, new))
    return f"torchrun --nproc-per-node 2 {name}.py"


ADAPTER = "import peft\nmodel = peft.get_peft_model(model, peft.LoraConfig(target_modules=['v_proj']))\n"
ADAMW = {"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto", "torch_adam": True}}


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [("lora", "trainer = ", f"{ADAPTER}trainer = "), ("configured", "zero = {", f"zero = {{'optimizer': {ADAMW},")],
    ids=["lora", "configured"],
)
def test_a_run_that_had_one_group_under_deepspeed_goes_on_with_two(name, old, new, reader):
    run = edited(reader, name, old, new)
    reader.type(f"{run} deepspeed {name}-first")
    assert len(harness.open_checkpoint(reader.folder / f"{name}-first/checkpoint-3").groups) == 1
    reader.type(f"roundtrip convert {name}-first/checkpoint-3 {name}-moved/checkpoint-3 --to dcp")
    reader.type(f"{run} fsdp2 {name}-second {name}-moved/checkpoint-3")
    assert losses(reader, f"{name}-second") == pytest.approx(losses(reader, f"{name}-first"), rel=1e-5)
    comparison = harness.diff(
        *(reader.folder / f"{name}-{own}/checkpoint-9" for own in ("first", "second")), within=1e-3
    )
    # Trainer logs the rate a step later when DeepSpeed steps the scheduler.
    assert not [found for found in comparison.differences if not found.state.endswith("learning_rate")]
