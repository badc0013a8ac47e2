"""`roundtrip versions` on real DeepSpeed releases."""

import importlib.metadata
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
INSTALLED = importlib.metadata.version("deepspeed")
ADAMW = {"type": "adamw", "lr": 1e-2}
MUON = {"params": "matrices", "type": "muon"}


def versions(*arguments, **environment):
    command = [sys.executable, "-m", "harness", "versions", "--device", "cpu", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True, timeout=3000)


def write(folder, **scenarios):
    for name, keys in scenarios.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(keys))
    return folder


@pytest.mark.nightly
def test_a_mended_defect_is_shown_with_its_release(tmp_path):
    scenario = "scenarios/regressions/mended/buffers.yaml"
    run = versions(scenario, "--deepspeed", "0.19.9,0.20.3", "--json", tmp_path / "out.json")
    assert run.returncode == 0, run.stdout + run.stderr
    assert "buffers  xfailed  passed   mended at 0.20.3" in run.stdout
    assert "known defects: 1 caught, 1 of them passing on another release or with a fix" in run.stdout
    report = json.loads((tmp_path / "out.json").read_text())
    assert [release["environment"]["deepspeed"] for release in report["releases"].values()] == ["0.19.9", "0.20.3"]
    assert {"change": "mended", "after": "0.19.9", "by": "0.20.3"} in report["table"][0]["changes"]


def test_a_folder_that_holds_another_release_runs_nothing(tmp_path):
    folder = tmp_path / "releases/0.19.9"
    (folder / "deepspeed-0.19.9.dist-info").mkdir(parents=True)
    (folder / "deepspeed").symlink_to(importlib.metadata.distribution("deepspeed").locate_file("deepspeed"))
    run = versions("--deepspeed", "0.19.9", ROUNDTRIP_CACHE=str(tmp_path))
    assert run.returncode == 3
    assert f"was asked for, but workers import {INSTALLED}" in run.stderr
    assert "passed" not in run.stdout


def test_bad_input_installs_nothing(tmp_path):
    run = versions("--deepspeed", "0.19.9,newest", ROUNDTRIP_CACHE=str(tmp_path))
    assert (run.returncode, run.stderr.count("\n"), list(tmp_path.iterdir())) == (2, 1, [])
    assert "not 'newest'" in run.stderr


@pytest.mark.nightly
def test_an_upgrade_that_breaks_a_case_is_named_and_replays(tmp_path):
    write(
        tmp_path, half={"optimizer": {"type": "sgd"}, "precision": "fp16", "phases": {"zero": 0, "dp": 1, "steps": 1}}
    )
    run = versions(tmp_path, "--deepspeed", "0.19.2,0.18.2", "--fixes", "none", TMPDIR=str(tmp_path))
    assert run.returncode == 1
    assert re.search(r"^half +passed +failed +broke at 0\.19\.2$", run.stdout, re.MULTILINE)
    replay = shlex.split(re.search(r"replay: roundtrip versions (.+)", run.stdout)[1])
    again = versions(*replay, TMPDIR=str(tmp_path))
    assert again.returncode == 1
    assert "0.19.2: 1 failed" in again.stdout


@pytest.mark.nightly
def test_healthy_runs_raise_no_alarm_on_older_releases(tmp_path):
    def twice(zero, **second):
        return [{"zero": zero, "dp": 2, "steps": 2}, {"zero": zero, "dp": 2, "steps": 2} | second]

    whole_gradients = {"zero_optimization": {"reduce_scatter": False}}
    no_getters = {"getters": False}  # after a load on these releases, they have the defects of mended/getter-after-*
    write(
        tmp_path,
        reshard={"optimizer": ADAMW, "clip": 0.05, "phases": twice(2, dp=3)} | no_getters,
        plain={"optimizer": ADAMW, "clip": 0.05, "phases": twice(0, resume="native")},
        muon={"optimizer": [MUON, ADAMW], "deepspeed": whole_gradients, "phases": twice(1, resume="native")},
        init={"optimizer": ADAMW, "phases": {"zero": 3, "dp": 1, "zero_init": True}},
        half={"optimizer": ADAMW, "precision": "fp16", "overflow": 2, "phases": twice(2, resume="native")} | no_getters,
        tp={
            "model": "transformer",
            "optimizer": ADAMW,
            "phases": {"zero": 2, "dp": 1, "tp": 2},
            "marks": "since_0_19_2",
        },
    )
    run = versions(tmp_path, "--deepspeed", "0.18.2,0.19.2", "--fixes", "none")
    assert run.returncode == 0, run.stdout + run.stderr
    assert "0.18.2: 5 passed, 1 skipped\n  1 skipped: it is marked since_0_19_2\n0.19.2: 6 passed\n" in run.stdout


@pytest.mark.nightly
def test_what_a_release_lacks_is_not_called_its_defect(tmp_path):
    write(
        tmp_path,
        mix={"optimizer": [MUON, {"type": "sgd", "lr": 0.1}], "phases": {"zero": 2, "dp": 1}},
        tp={"model": "transformer", "optimizer": ADAMW, "phases": {"zero": 2, "dp": 1, "tp": 2}},
        zero3={"optimizer": [MUON, ADAMW], "phases": {"zero": 3, "dp": 1}},
    )
    run = versions(tmp_path, "--deepspeed", "0.18.2", "--json", tmp_path / "out.json", TMPDIR=str(tmp_path))
    results = json.loads((tmp_path / "out.json").read_text())["releases"]["0.18.2"]["results"]
    assert (run.returncode, [result["verdict"] for result in results]) == (3, ["error"] * 3)
    assert all(result["crash"]["message"].startswith("DeepSpeed 0.18.2 has no ") for result in results)
