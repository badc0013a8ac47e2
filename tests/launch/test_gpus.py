"""Jobs on made-up GPUs: leases, sharing, and the fork server. The processes are real, and none needs a GPU."""

import contextlib
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
from leased_ranks import GPUS, seen

import harness
from harness.launch import connection
from harness.launch.cluster import ClusterLauncher
from harness.launch.devices import Gpu
from harness.launch.jobs import Job
from harness.launch.launcher import Launcher
from harness.launch.leases import lease
from harness.launch.messages import Introduction, decode, encode
from harness.runner.session import Session
from harness.runner.suite import gather_cases, run_cases

GROWS = {"optimizer": {"type": "adamw"}, "phases": [{"zero": 2, "dp": 1}, {"zero": 3, "dp": 2}]}
DRIVER = """
static int started;
int cuInit(unsigned flags) { started = 1; return 0; }
int cuDeviceGetCount(int *count) { return started ? 0 : 3; }
"""
TOUCHING = """
import ctypes, sys, torch
from harness.engines.cuda_state import has_touched_cuda
print(has_touched_cuda())
driver = ctypes.CDLL(sys.argv[1])
print(has_touched_cuda())
torch.cuda._is_in_bad_fork, real = (lambda: True), torch.cuda._is_in_bad_fork
print(has_touched_cuda())
torch.cuda._is_in_bad_fork = real
driver.cuInit(0)
print(has_touched_cuda())
"""


@pytest.fixture(autouse=True)
def own_leases(tmp_path, monkeypatch):
    monkeypatch.setattr("harness.launch.launcher.cache_folder", lambda: tmp_path)


@pytest.fixture(scope="module", autouse=True)
def the_cpu_at_the_end():
    """The launcher and the server take the CUDA route, and DeepSpeed is told to train on the CPU."""
    with pytest.MonkeyPatch.context() as patch:
        real = connection._environment
        # Where it is shown GPUs and finds no driver, a CUDA build of torch starts CUDA in order to count them.
        on_the_cpu = {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
        patch.setattr(connection, "_environment", lambda device: real(device) | on_the_cpu)
        yield


@pytest.fixture(scope="module")
def launcher():
    with contextlib.closing(Launcher("cuda", GPUS)) as own:
        yield own


def job(folder, ranks, timeout=300, **arguments):
    return Job("look", "leased_ranks:look", arguments | {"folder": folder}, folder, timeout, ranks)


def test_jobs_at_once_are_warm_forks_that_see_different_gpus(launcher, tmp_path):
    a, b = tmp_path / "a.here", tmp_path / "b.here"
    jobs = [job(tmp_path / "a", 2, mine=a, theirs=b), job(tmp_path / "b", 1, mine=b, theirs=a)]
    with ThreadPoolExecutor(2) as pool:
        assert [outcome.crash for outcome in pool.map(launcher.run, jobs)] == [None, None]
    two, one = (seen(tmp_path / name, "CUDA_VISIBLE_DEVICES") for name in "ab")
    assert two[0] == two[1]
    assert sorted(two[0].split(",") + one) == ["2", "5", "GPU-abc"]
    assert seen(tmp_path / "a", "is_fork") == [True, True]
    assert seen(tmp_path / "a", "LOCAL_RANK") == ["0", "1"]
    assert seen(tmp_path / "a", "NCCL_HOSTID") == [None, None]
    assert seen(tmp_path / "a", "CUBLAS_WORKSPACE_CONFIG") == [":4096:8"] * 2


def test_more_ranks_than_gpus_each_pose_as_a_host_with_one(launcher, tmp_path):
    assert launcher.run(job(tmp_path, 4)).crash is None
    assert seen(tmp_path, "CUDA_VISIBLE_DEVICES") == ["5", "GPU-abc", "2", "5"]
    assert len(set(seen(tmp_path, "NCCL_HOSTID"))) == 4
    assert seen(tmp_path, "CROSS_RANK") == ["0", "1", "2", "3"]
    same = {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    same |= {"NCCL_NET_PLUGIN": "none", "NCCL_RAS_ENABLE": "0", "NCCL_MAX_NCHANNELS": "1"}
    assert {name: set(seen(tmp_path, name)) for name in same} == {name: {value} for name, value in same.items()}


def test_ranks_that_share_wait_for_another_runs_gpu_outside_their_deadline(launcher, tmp_path):
    waiting, timeout = threading.Event(), 10
    with ThreadPoolExecutor(1) as pool:
        with lease(tmp_path / "gpus", GPUS, 1, lambda: None):
            future = pool.submit(launcher.run, job(tmp_path, 4, timeout), lambda _: waiting.set())
            assert waiting.wait(60)
            time.sleep(timeout + 1)
            assert not future.done()
        assert future.result().crash is None


def test_a_compilation_waits_for_no_gpu(launcher, tmp_path):
    with lease(tmp_path / "gpus", GPUS, 3, lambda: None):
        assert launcher.run(replace(job(tmp_path, 1), occupies_gpus=False), pytest.fail).crash is None


def test_closing_ends_the_wait_for_gpus(tmp_path):
    own = Launcher("cuda", GPUS)
    with lease(tmp_path / "gpus", GPUS, 3, lambda: None), pytest.raises(harness.HarnessError, match="interrupted"):
        own.run(job(tmp_path, 1), lambda _: own.close())


def test_after_an_import_has_touched_cuda_ranks_are_new_interpreters(tmp_path, monkeypatch):
    (tmp_path / "touches_cuda.py").write_text("import torch\ntorch.cuda._initialized = True\n")
    monkeypatch.syspath_prepend(tmp_path)
    with contextlib.closing(Launcher("cuda", GPUS)) as own:
        assert own.run(replace(job(tmp_path, 2), preload=("touches_cuda",))).crash is None
        hang = own.run(Job("stall", "leased_ranks:stall", {}, tmp_path / "stall", 5)).crash
    assert seen(tmp_path, "is_fork") == [False, False]
    assert seen(tmp_path, "CUDA_VISIBLE_DEVICES") == ["5,GPU-abc"] * 2
    assert "in stall" in hang.detail


def test_a_stack_arrives_though_the_working_folder_shows_none(launcher, tmp_path):
    """So it is with a file that another node holds open."""
    stalls = Job("stall", "leased_ranks:stall", {}, tmp_path, 3, ranks=2)
    for rank in range(2):
        stalls.rank_file(rank, "stack").symlink_to(os.devnull)
    assert launcher.run(stalls).crash.detail.count("in stall") == 2


@pytest.mark.nightly
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_driver_that_has_started_is_noticed_and_one_that_is_only_loaded_is_not(tmp_path):
    library = tmp_path / "libcuda.so.1"
    build = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, "-x", "c", "-"]
    subprocess.run(build, input=DRIVER, text=True, check=True)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", TOUCHING, library], env=environment, capture_output=True, text=True)
    assert done.stdout.split() == ["False", "False", "True", "True"], done.stderr


@pytest.mark.parametrize("frontend", ["deepspeed", pytest.param("accelerate", marks=pytest.mark.nightly)])
def test_a_result_says_that_its_ranks_shared_a_gpu(launcher, session, monkeypatch, frontend):
    monkeypatch.setattr(launcher, "gpus", GPUS[:1])
    monkeypatch.setitem(launcher._connections, "cpu", session.launcher.connect())
    alone = GROWS | {"phases": [{"zero": 2, "dp": 1}]}
    cases = gather_cases([GROWS | {"frontend": frontend}, alone])
    shared, single = run_cases(cases, Session(launcher=launcher)).results
    assert (shared.verdict, shared.exercised["shared_gpus"]) == ("passed", 1)
    assert any("2 ranks shared one GPU" in warning for warning in shared.warnings)
    assert (single.verdict, single.exercised.get("shared_gpus")) == ("passed", None)


@pytest.mark.parametrize(
    ("device", "strict", "verdict"), [("cuda", True, "error"), ("auto", True, "error"), ("auto", False, "skipped")]
)
def test_strict_and_auto_want_a_gpu_for_each_rank(device, strict, verdict):
    with Session(launcher=Launcher(device, GPUS[:2]), strict=strict) as session:
        (result,) = run_cases(gather_cases([GROWS | {"phases": [{"zero": 2, "dp": 3}]}]), session).results
    assert result.verdict == verdict
    assert "needs 3 GPUs, and torch sees 2" in result.reason


def test_torchs_engines_count_their_gpus_and_share_them_as_deepspeed_does(launcher, session, monkeypatch):
    monkeypatch.setattr(launcher, "gpus", GPUS[:1])
    monkeypatch.setitem(launcher._connections, "cpu", session.launcher.connect())
    cases = gather_cases([GROWS | {"phases": [{"engine": name, "dp": 2, "steps": 1} for name in ("fsdp2", "ddp")]}])
    (refused,) = run_cases(cases, Session(launcher=launcher, strict=True)).results
    assert (refused.verdict, "needs 2 GPUs" in refused.reason) == ("error", True)
    (shared,) = run_cases(cases, Session(launcher=launcher)).results
    assert (shared.verdict, shared.exercised["shared_gpus"]) == ("passed", 1)


def gathered(monkeypatch, device, *nodes):
    """Each node is a count of torchrun's processes and a count of GPUs."""
    agents = []
    for node, (slots, count) in enumerate(nodes):
        gpus = [Gpu(f"{node}-{index}", str(index)) for index in range(count)]
        for local_rank in range(slots):
            sent = Introduction(len(agents), f"n{node}", str(node), local_rank, gpus, mark=None)
            agents.append(decode(encode(sent)))
    roster = SimpleNamespace(agents=dict(enumerate(agents)), wait_for_all=lambda _: None)
    monkeypatch.setattr("harness.launch.cluster.Roster", lambda _: roster)
    monkeypatch.setenv("MASTER_ADDR", "n0")
    cluster = ClusterLauncher(device, SimpleNamespace(slots=len(agents)), None)
    cluster.gather(0)
    return cluster


def test_under_torchrun_only_a_phase_that_reaches_a_crowded_node_shares(monkeypatch):
    cluster = gathered(monkeypatch, "cuda", (2, 2), (2, 1))
    assert [cluster.shared_gpus(ranks) for ranks in (3, 4)] == [0, 3]
    assert (cluster.shortage(4), cluster.shortage(3, strict=True)) == (None, None)
    assert "needs 4 GPUs" in cluster.shortage(4, strict=True)
    assert not any("NCCL_HOSTID" in environment for environment in cluster._placement(3).values())
    shared = cluster._placement(4).values()
    assert [environment["CUDA_VISIBLE_DEVICES"] for environment in shared] == ["0", "1", "0", "0"]
    assert not any("NCCL_SOCKET_IFNAME" in environment for environment in shared)


def test_under_torchrun_auto_never_shares_and_cuda_needs_a_gpu_on_every_node(monkeypatch):
    assert gathered(monkeypatch, "auto", (2, 2), (2, 1)).device == "cpu"
    assert gathered(monkeypatch, "auto", (2, 2), (1, 1)).device == "cuda"
    with pytest.raises(harness.HarnessError, match="rank 2 on n1 sees no GPU"):
        gathered(monkeypatch, "cuda", (2, 2), (1, 0))
