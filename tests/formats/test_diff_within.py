"""`roundtrip diff --within` tells a correctly moved run from a broken one."""

import json
import math
import shutil

import pytest
import torch
from plain_training import ADAMW, config, initialize, on_ranks, train
from safetensors.torch import save_file
from saved_runs import MODEL, command, rewrite, shard  # noqa: F401

import harness.fixes


def run_to_step_5(folder, stage, source=None, **keywords):
    harness.fixes.apply()
    engine = initialize(config(stage, ADAMW))
    if source:
        engine.load_checkpoint(source, **keywords)
    else:
        train(engine, 2)
        engine.save_checkpoint(folder.with_name("start"))
    train(engine, 3)
    engine.save_checkpoint(folder, client_state={"loss": 0.25, "epoch": 1000.0, "average": torch.full((3,), 0.5)})


@pytest.fixture(scope="module")
def runs(session, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    on_ranks(session, run_to_step_5, folder / "straight", 2)
    on_ranks(session, run_to_step_5, folder / "moved", 3, folder / "start", ranks=1)
    on_ranks(session, run_to_step_5, folder / "broken", 3, folder / "start", load_optimizer_states=False, ranks=1)
    return folder


def test_the_exit_status_tells_a_moved_run_from_a_broken_one(runs, command, tmp_path):  # noqa: F811
    straight, report = runs / "straight", tmp_path / "diff.json"
    assert command("diff", straight, runs / "moved")[0] == 1
    status, output = command("diff", straight, runs / "moved", "--within", "1e-5", "--json", report)
    found = json.loads(report.read_text())
    largest = found["largest"]
    assert (status, found["passed"], found["within"], found["differences"]) == (0, True, 1e-5, [])
    assert output.startswith("within 1e-05; ") and 0 < largest["relative_error"] < 1e-5
    assert (
        f"largest relative error: {largest['relative_error']:.3g}, in {largest['param']} {largest['state']}" in output
    )
    assert command("diff", straight, runs / "moved", "--within", 0.99 * largest["relative_error"])[0] == 1
    status, output = command("diff", straight, runs / "broken", "--within", "1e-5", "--no-strict")
    assert status == 1 and "; relative error " in output


def states(content):
    return content["optimizer_state_dict"]["base_optimizer_state"]["state"][0]


def groups(content):
    return content["optimizer_state_dict"]["base_optimizer_state"]["param_groups"]


SHARDS = [shard(0), shard(1)]
CHANGES = {
    "a moment": (SHARDS, lambda content: states(content)["exp_avg"].mul_(1.01), 0.01),
    "a loss": ([MODEL], lambda content: content.update(loss=0.26), 0.04),
    "the client's tensor": ([MODEL], lambda content: content["average"].mul_(1.02), 0.02),
    "a step count": (SHARDS, lambda content: states(content)["step"].add_(1), None),
    "the client's count": ([MODEL], lambda content: content.update(epoch=1001.0), None),
    "a counter": ([MODEL], lambda content: content.update(global_samples=121), None),
    "a rate": (SHARDS, lambda content: groups(content)[0].update(lr=0.0101), None),
    "a missing state": (SHARDS, lambda content: states(content).pop("exp_avg"), None),
    "a NaN": (SHARDS, lambda content: states(content)["exp_avg"][:1].fill_(math.nan), None),
    "a working weight": ([MODEL], lambda content: content["module"]["last.bias"].mul_(1.001), None),
}


@pytest.mark.parametrize("name", CHANGES)
def test_only_what_rounding_can_move_is_allowed(runs, command, tmp_path, name):  # noqa: F811
    files, change, error = CHANGES[name]
    changed = shutil.copytree(runs / "straight", tmp_path / "changed")
    for file in files:
        rewrite(changed / "global_step5" / file, change)
    status, output = command("diff", runs / "straight", changed, "--within", "0.9", "--no-strict")
    assert status == (1 if error is None else 0), output
    if error:
        assert f"largest relative error: {error}," in output
        assert command("diff", runs / "straight", changed, "--within", 0.9 * error)[0] == 1


def test_the_weights_beside_a_checkpoint_are_allowed_the_same(runs, command, tmp_path):  # noqa: F811
    folders = [shutil.copytree(runs / "straight", tmp_path / name) for name in ("first", "second")]
    for folder, value in zip(folders, (1.0, 1.001), strict=True):
        save_file({"weight": torch.full((4,), value)}, folder / "model.safetensors")
    assert [command("diff", *folders, "--within", within)[0] for within in ("2e-3", "5e-4")] == [0, 1]


@pytest.mark.parametrize("value", ["-1e-5", "nan", "inf", "1", "1%", ""])
def test_a_value_that_is_no_relative_error_is_refused(runs, command, value):  # noqa: F811
    status, output = command("diff", runs / "straight", runs / "moved", f"--within={value}")
    assert status == 2 and "within" in output and "Traceback" not in output
