"""Choosing a device, and running jobs on leased GPUs. No test here needs one."""

import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

import harness
from harness.launch import devices
from harness.launch.connection import Connection
from harness.launch.devices import Gpu, find_gpus
from harness.launch.jobs import Job
from harness.launch.launcher import Launcher
from harness.launch.leases import lease
from harness.runner.session import Session
from harness.runner.suite import gather_cases, run_cases

GPUS = [Gpu("first", "5"), Gpu("second", "GPU-abc"), Gpu("third", "2")]
SCENARIO = "optimizer: {type: adamw}\nphases: [{zero: 1, dp: 1}, {zero: 1, dp: 2}]\n"
RANK = """
import os, pathlib, sys, time

def look(rank, mine=None, theirs=None):
    if mine:
        pathlib.Path(mine).touch()
    while theirs and not pathlib.Path(theirs).exists():
        time.sleep(0.05)
    return os.environ["CUDA_VISIBLE_DEVICES"], os.environ["DS_ACCELERATOR"], "torch" in sys.modules
"""
TORCH_WITH_GPUS = """
from types import SimpleNamespace
print("a warning, perhaps")
cuda = SimpleNamespace(
    is_available=lambda: True,
    device_count=lambda: {count},
    get_device_properties=lambda index: SimpleNamespace(uuid=f"uuid{{index}}"),
)
"""


@pytest.fixture
def pretend_torch(tmp_path, monkeypatch):
    """A machine with a driver, whose probe imports the given text as torch."""
    monkeypatch.setattr(devices, "_DRIVER_FILES", (str(tmp_path),))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return (tmp_path / "torch.py").write_text


@pytest.fixture
def launcher(tmp_path, monkeypatch):
    (tmp_path / "leased_rank.py").write_text(RANK)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("ROUNDTRIP_CACHE", str(tmp_path))
    with contextlib.closing(Launcher("cuda", GPUS)) as own:
        yield own


def job(folder, ranks, timeout=300, **arguments):
    return Job("look", "leased_rank:look", arguments, folder, timeout, ranks)


def without_gpus(folder, *arguments):
    (folder / "scenarios").mkdir(exist_ok=True)
    (folder / "scenarios" / "pair.yaml").write_text(SCENARIO)
    (folder / "conftest.py").write_text('pytest_plugins = ["harness.plugin"]')
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", *arguments, "--device", "cuda"]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)


def test_auto_starts_no_process_where_there_is_no_driver(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "_DRIVER_FILES", (str(tmp_path / "absent"),))
    monkeypatch.delattr(subprocess, "Popen")
    assert Launcher("auto").device == "cpu"


@pytest.mark.parametrize(("count", "device"), [(0, "cpu"), (1, "cpu"), (2, "cuda")])
def test_auto_takes_cuda_from_two_gpus_on(pretend_torch, count, device):
    pretend_torch(TORCH_WITH_GPUS.format(count=count))
    assert Launcher("auto").device == device
    assert Launcher("cpu").device == "cpu"


def test_gpus_are_picked_by_the_names_that_the_user_gave(pretend_torch, monkeypatch):
    pretend_torch(TORCH_WITH_GPUS.format(count=2))
    assert find_gpus("cuda") == [Gpu("uuid0", "0"), Gpu("uuid1", "1")]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3, GPU-abc,-1,0")  # CUDA stops at an invalid entry
    assert find_gpus("cuda") == [Gpu("uuid0", "3"), Gpu("uuid1", "GPU-abc")]


def test_a_broken_driver_is_an_error_and_not_a_quiet_cpu_run(pretend_torch):
    pretend_torch("raise RuntimeError('driver mismatch')")
    with pytest.raises(harness.HarnessError, match=r"(?s)--device cpu.*driver mismatch"):
        Launcher("auto")


def test_an_unknown_device_is_bad_input():
    with pytest.raises(harness.InputError, match="auto, cpu, cuda"):
        harness.run(device="gpu")


def test_jobs_at_once_see_different_gpus_from_fresh_interpreters(launcher, tmp_path):
    a, b = tmp_path / "a.here", tmp_path / "b.here"
    jobs = [job(tmp_path / "a", 2, mine=a, theirs=b), job(tmp_path / "b", 1, mine=b, theirs=a)]
    with ThreadPoolExecutor(2) as pool:
        two, one = (outcome.value for outcome in pool.map(launcher.run, jobs))
    assert sorted([*two[0].split(","), one[0]]) == ["2", "5", "GPU-abc"]
    assert two[1:] == one[1:] == ("cuda", False)


def test_the_wait_for_gpus_is_not_part_of_the_deadline(launcher, tmp_path):
    waiting, timeout = threading.Event(), 10
    with ThreadPoolExecutor(1) as pool:
        with lease(tmp_path / "gpus", GPUS, 3, lambda: None):
            future = pool.submit(launcher.run, job(tmp_path, 1, timeout), lambda _: waiting.set())
            assert waiting.wait(60)
            time.sleep(timeout + 1)
            assert not future.done()
        assert future.result().value == ("5", "cuda", False)


@pytest.mark.nightly
def test_a_scenario_takes_the_cuda_route_with_the_cpu_at_its_end(launcher, monkeypatch):
    """Leases and new interpreters for the ranks, and the warm server for the conversion and the checks."""
    kinds = []

    def on_the_cpu(device, is_warm):
        kinds.append((device, is_warm))
        return Connection("cpu", is_warm)

    monkeypatch.setattr("harness.launch.launcher.Connection", on_the_cpu)
    report = run_cases(gather_cases([yaml.safe_load(SCENARIO)]), Session(launcher=launcher))
    assert report.passed
    assert kinds == [("cuda", False), ("cpu", True)]


def test_closing_ends_the_wait_for_gpus(launcher, tmp_path):
    with lease(tmp_path / "gpus", GPUS, 3, lambda: None), pytest.raises(harness.HarnessError, match="interrupted"):
        launcher.run(job(tmp_path, 1), lambda _: launcher.close())


@pytest.mark.parametrize(("flags", "verdict"), [((), "skipped"), (("--strict",), "error")])
def test_too_few_gpus_for_the_command(tmp_path, flags, verdict):
    done = without_gpus(tmp_path, "harness", "run", "scenarios", "--json", "report.json", *flags)
    (result,) = json.loads((tmp_path / "report.json").read_text())["results"]
    assert (done.returncode, result["verdict"]) == (3, verdict)
    assert "needs 2 GPUs, and torch sees none" in result["reason"]
    assert result["reason"] in done.stdout


@pytest.mark.parametrize(("flags", "status", "tally"), [((), 0, "1 skipped"), (("--strict-device",), 1, "1 failed")])
def test_too_few_gpus_for_pytest(tmp_path, flags, status, tally):
    done = without_gpus(tmp_path, "pytest", "-rs", *flags)
    assert done.returncode == status
    assert tally in done.stdout
    assert "needs 2 GPUs" in done.stdout
