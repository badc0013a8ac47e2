"""The converter's guarantees hold for DCP and safetensors, as input and as output."""

import functools
import resource
import shutil

import pytest
from saved_runs import OTHERS, contents, copy_of, copy_of_run, saved, shard
from torch_runs import DCP_FIXTURES, Run, save

import harness
from harness.errors import CheckpointError
from harness.formats import conversion
from harness.formats.universal import destination

from .test_convert_interrupted import (
    CHANGING,
    CREATING,
    FULL,
    KILLED,
    convert_in_child,
    fill_the_disk,
    from_change,
    kill,
)

TARGETS = {
    "dcp": {"to": "dcp"},
    "folders": {"to": "dcp", "keys": "accelerate"},
    "whole files": {"to": "dcp", "keys": "accelerate-full"},
    "safetensors": {"to": "safetensors", "with_optimizer": True, "max_shard_size": 300},
}
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:.*fork:DeprecationWarning")
each_target = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)


@each_target
def test_an_earlier_output_is_replaced_and_no_pointer_is_made(target, tmp_path):
    output = harness.convert(saved("zero2", 2), tmp_path / "output", **target)
    harness.convert(saved("zero2"), output, **target)
    assert [path.name for path in tmp_path.iterdir()] == ["output"]
    assert contents(output) == contents(harness.convert(saved("zero2"), tmp_path / "fresh", **target))


def save_over(output):
    file = max((path for path in output.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)
    file.write_bytes(file.read_bytes()[::-1])


@each_target
@pytest.mark.parametrize(
    "change",
    [
        lambda output: (output / "config.json").write_text("{}"),
        lambda output: (output / "mine").mkdir(),
        lambda output: (output / ".roundtrip.jsonl").unlink(),
        save_over,
    ],
)
def test_nothing_that_the_converter_did_not_write_is_deleted(target, change, tmp_path):
    change(output := harness.convert(saved("zero2", 2), tmp_path / "output", **target))
    before = contents(tmp_path)
    with pytest.raises(CheckpointError, match="no converter is known to have written"):
        harness.convert(saved("zero2"), output, **target)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("to", ["universal", "dcp", "safetensors"])
def test_no_checkpoint_is_written_over(to, tmp_path):
    torchs, trainers = save(Run(steps=1).state(), tmp_path / "torch"), copy_of_run("trainer-zero2", tmp_path)
    ours = harness.convert(trainers, tmp_path / "ours", to="dcp")
    before = contents(tmp_path)
    pairs = [(trainers, torchs), (torchs, trainers), (trainers, trainers), (ours, ours), (ours, ours / "optimizer_0")]
    for source, output in (*pairs, (torchs, torchs), (torchs, torchs / "inside"), (torchs, tmp_path)):
        with pytest.raises(CheckpointError):
            harness.convert(source, output, to=to)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("to", "name"), [("dcp", shard(1)), ("safetensors", shard(1)), ("universal", "__1_0.distcp"), ("dcp", ".metadata")]
)
def test_a_source_that_is_saved_again_meanwhile(to, name, tmp_path):
    source = (
        copy_of("zero2", tmp_path) if name == shard(1) else shutil.copytree(DCP_FIXTURES / "2.14/app", tmp_path / "a")
    )

    def save_again(stage, done, total):
        if stage == "writing" and done == total:
            shutil.copy(source / name, source / "next")
            (source / "next").replace(source / name)

    with pytest.raises(CheckpointError, match="it changed while it was being read"):
        conversion.convert(source, tmp_path / "output", to=to, progress=save_again)
    assert list(tmp_path.iterdir()) == [source]


@each_target
def test_an_interrupt_leaves_nothing(target, tmp_path):
    def interrupt(stage, done, total):
        if stage == "writing" and done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        conversion.convert(OTHERS / "trainer-zero2", tmp_path / "output", progress=interrupt, **target)
    assert not contents(tmp_path)


@each_target
@pytest.mark.parametrize("limit", [0, 1500])
def test_a_write_that_the_kernel_cuts_short(target, limit, tmp_path):
    output = harness.convert(saved("zero2", 2), tmp_path / "output", **target)
    before, prepare = contents(tmp_path), functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, (limit, limit))
    assert convert_in_child(saved("zero2"), output, prepare, **target) == FULL
    assert contents(tmp_path) == before


def stopped_at_each_change(source, output, target, events, action):
    """Yields each exit status, until there is no later change to stop at."""
    for change in range(1000):
        shutil.rmtree(output.parent, ignore_errors=True)
        conversion.convert(saved("zero2", 2), output, durable=False, **target)
        if not (
            status := convert_in_child(source, output, functools.partial(from_change, change, events, action), **target)
        ):
            return
        yield status


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("name", "can_exchange"), [("dcp", True), ("from dcp", True), *((name, False) for name in TARGETS)]
)
def test_a_kill_or_a_full_disk_at_any_moment(name, can_exchange, monkeypatch, tmp_path):
    target, source, output = TARGETS.get(name, {}), saved("zero2"), tmp_path / "run/output"
    source = source if target else DCP_FIXTURES / "2.14/app"
    if not can_exchange:
        monkeypatch.setattr(destination, "_exchange", lambda *_: False)
    old = contents(harness.convert(saved("zero2", 2), tmp_path / "old", **target))
    new, found = contents(harness.convert(source, tmp_path / "new", **target)), []
    for events, action, due in ((CHANGING, kill, KILLED), (CREATING, fill_the_disk, FULL)):
        for status in stopped_at_each_change(source, output, target, events, action):
            assert status == due
            found.append(contents(output if output.exists() else output.with_name(".output.previous")))
            conversion.convert(source, output, durable=False, **target)
            assert contents(output) == new
            assert {path.name for path in output.parent.iterdir()} <= {"output", "latest_universal"}
    assert all(own in (old, new) for own in found)
    assert old in found
    assert new in found
