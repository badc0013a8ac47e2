"""Whole scripts in fresh interpreters: the manual's example, a Trainer script and the benchmark."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from plain_training import PEAKS, on_ranks

from harness.formats.reading import open_checkpoint

ROOT = Path(__file__).parents[2]
SUPPORT = ROOT / "tests" / "support"
PAGE = (ROOT / "docs/guides/resume-elsewhere.md").read_text()
TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
]
ENVIRONMENT = {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


def python(folder, *arguments, compiles=False):
    environment = os.environ | ENVIRONMENT | {"TORCHDYNAMO_DISABLE": "0" if compiles else "1"}
    environment["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "compiled")
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
    return done.stdout


def uninterrupted(script, folder):
    os.chdir(folder)
    sys.argv[:] = [str(script), "2", "20"]
    runpy.run_path(str(script))


@pytest.mark.nightly
@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
def test_the_pages_example_ends_where_an_uninterrupted_run_does(session, tmp_path, tmp_path_factory, compiles):
    script = re.search(r"```python\n(# train.py\n.*?)```", PAGE, re.DOTALL)[1]
    # The ranks are ended by whatever runs the script here.
    (tmp_path / "train.py").write_text(script.replace("torch.distributed.destroy_process_group()", ""))
    for ranks, stage, first, last in [(2, 2, 0, 10), (1, 3, 10, 15), (2, 1, 15, 20)]:
        arguments = ["--nproc-per-node", ranks, SUPPORT / "run_on_cpu.py", "train.py", stage, last]
        assert f"starting after step {first}" in python(tmp_path, *TORCHRUN, *arguments, compiles=compiles)
    saves = [open_checkpoint(tmp_path / "run" / f"global_step{step}") for step in (10, 15, 20)]
    assert [(save.zero, save.dp) for save in saves] == [(2, 2), (3, 1), (1, 2)]
    assert any((tmp_path / "compiled").rglob("*.so")) == compiles
    straight = tmp_path_factory.mktemp("uninterrupted")
    on_ranks(session, uninterrupted, tmp_path / "train.py", straight)
    expected, resumed = (open_checkpoint(folder / "run") for folder in (straight, tmp_path))
    assert resumed.header["global_steps"] == 20
    assert [group["lr"] for group in resumed.groups] == [0.02, 1e-3]
    for key in [("0.weight", "fp32"), ("0.weight", "momentum_buffer"), ("2.bias", "fp32"), ("2.bias", "exp_avg_sq")]:
        assert (resumed.read(key) - expected.read(key)).norm() < 1e-4 * expected.read(key).norm()


def test_the_fixes_reach_a_trainer_that_is_imported_after_them(tmp_path):
    assert f"peaks: {PEAKS}" in python(tmp_path, *TORCHRUN, SUPPORT / "trainer_script.py")


@pytest.mark.nightly
def test_the_benchmarks_model_learns_and_muon_clip_matches_zero0(tmp_path):
    output = python(tmp_path, ROOT / "benchmarks" / "muon_clip.py", "--steps", 20, "--pairs", 2)
    rows = {cells[0]: cells[1:] for line in output.splitlines() if (cells := line.strip("| ").split(" | "))}
    stock, fixed, zero0 = (
        [float(cell) for cell in rows[name][:-1]] for name in ("ZeRO-2, stock", "ZeRO-2, muon-clip", "ZeRO-0, stock")
    )
    assert fixed == pytest.approx(zero0, abs=0.01)
    assert fixed[-1] < stock[-1] < stock[0]
    assert "muon-tp" in rows
