"""`roundtrip run` under two real torchruns on loopback, each standing for a node."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time

import psutil
import pytest
import yaml

PATIENCE = 600
HOOKS = """
import os, pathlib, time

HERE = pathlib.Path(__file__).parent

def note(phase, rank):
    if rank is not None:
        seen = [os.environ[name] for name in ("NODE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "CROSS_RANK", "CROSS_SIZE")]
        (HERE / f"seen-{phase}-{rank}").write_text(" ".join(seen))

def fail(phase, rank):
    if rank == 1:
        raise ValueError("planted on the second node")

def hang(phase, rank):
    if rank == 1:
        (HERE / "hanging").touch()
        time.sleep(3600)
"""


class Cluster:
    def __init__(self, folder):
        self.folder, self.nodes = folder, []
        (folder / "hooks.py").write_text(HOOKS)

    def add(self, name, *sizes, **keys):
        phases = [{"zero": zero, "dp": dp, "steps": 1} for zero, dp in sizes]
        scenario = {"optimizer": {"type": "adamw", "lr": 0.01}, "phases": phases} | keys
        (self.folder / f"{name}.yaml").write_text(yaml.safe_dump(scenario))

    def start(self, *slots, work=("shared", "shared"), as_with_slurm=False):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        for node, count in enumerate(slots):
            meeting = (
                f"--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{port} --rdzv-id test --local-addr 127.0.0.1"
                if as_with_slurm
                else f"--node-rank {node} --master-addr 127.0.0.1 --master-port {port}"
            )
            torchrun = f"-m torch.distributed.run --nnodes {len(slots)} --nproc-per-node {count} {meeting}"
            harness = f"-m harness run . --device cpu --work .{work[node]} --json report.json"
            with (self.folder / f"node{node}.log").open("w") as log:
                process = subprocess.Popen(
                    [sys.executable, *torchrun.split(), *harness.split()],
                    cwd=self.folder,
                    env=os.environ | {"NODE": str(node), "GLOO_SOCKET_IFNAME": "lo", "CLUSTER": str(self.folder)},
                    stdout=log,
                    stderr=log,
                )
            self.nodes.append(process)

    def wait(self):
        statuses = [node.wait(PATIENCE) for node in self.nodes]
        wait_for(lambda: not self.processes())
        return statuses

    def processes(self):
        everyone = psutil.process_iter(["environ"])
        return [p for p in everyone if (p.info["environ"] or {}).get("CLUSTER") == str(self.folder)]

    def log(self, node):
        return (self.folder / f"node{node}.log").read_text()

    def results(self):
        return {result["name"]: result for result in json.loads((self.folder / "report.json").read_text())["results"]}


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


@pytest.fixture
def cluster(tmp_path):
    own = Cluster(tmp_path)
    yield own
    for process in own.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    for index, node in enumerate(own.nodes):
        node.wait()
        print(own.log(index))


@pytest.mark.nightly
def test_phases_of_different_sizes_span_two_nodes(cluster):
    cluster.add("grows-and-shrinks", (2, 2), (3, 3), (1, 1), setup="hooks:note")
    cluster.add("too-large", (2, 4))
    cluster.start(1, 2)

    assert cluster.wait() == [0, 0]
    results = cluster.results()
    assert results["grows-and-shrinks"]["verdict"] == "passed"
    checks = {check["name"] for check in results["grows-and-shrinks"]["checks"]}
    assert checks == {"convert", "restore", "continue", "reference"}
    # By phase and rank: the node, the local rank, how many ranks that node has, and its place among how many nodes.
    assert {path.name: path.read_text() for path in cluster.folder.glob("seen-*")} == {
        "seen-0-0": "0 0 1 0 2",
        "seen-0-1": "1 0 1 1 2",
        "seen-1-0": "0 0 1 0 2",
        "seen-1-1": "1 0 2 1 2",
        "seen-1-2": "1 1 2 1 2",
        "seen-2-0": "0 0 1 0 1",
    }
    assert results["too-large"]["verdict"] == "skipped"
    assert results["too-large"]["reason"] == "needs 4 ranks, and torchrun started 3"
    assert not list((cluster.folder / ".shared").iterdir())


@pytest.mark.nightly
def test_a_failure_on_another_node_fails_that_case_alone_and_every_node(cluster):
    cluster.add("a-raises", (2, 2), setup="hooks:fail")
    cluster.add("b-hangs", (2, 2), setup="hooks:hang", timeout=15)
    cluster.add("c-differs", (2, 2), optimizer={"type": "muon", "lr": 0.02, "params": "matrices"}, clip=0.05,
                model={"frozen": ["*.bias", "norms.*"]}, fixes="none")  # fmt: skip
    cluster.add("d-healthy", (2, 2))
    cluster.start(1, 1)

    assert cluster.wait() == [1, 1]
    raises, hangs, differs, healthy = cluster.results().values()
    assert [result["verdict"] for result in (raises, hangs, differs, healthy)] == ["failed"] * 3 + ["passed"]
    assert (raises["crash"]["rank"], raises["crash"]["message"]) == (1, "ValueError: planted on the second node")
    assert hangs["crash"]["kind"] == "timeout"
    assert "in hang" in hangs["crash"]["detail"].partition("rank 1, ")[2]
    assert [check["name"] for check in differs["checks"] if not check["passed"]] == ["reference"]
    assert all("exitcode  : 1 " in cluster.log(node) for node in (0, 1))


@pytest.mark.nightly
def test_a_lost_node_is_not_blamed_on_the_code_under_test(cluster):
    cluster.add("a-loses-a-node", (2, 2), setup="hooks:hang")
    cluster.add("b-needs-it", (2, 2))
    cluster.add("c-does-not", (2, 1))
    cluster.start(1, 1)
    wait_for((cluster.folder / "hanging").exists)
    (agent,) = psutil.Process(cluster.nodes[1].pid).children()
    agent.kill()

    assert cluster.wait() == [1, 1]
    lost, needs, independent = cluster.results().values()
    assert [result["verdict"] for result in (lost, needs, independent)] == ["error", "error", "passed"]
    assert all("torchrun's rank 1 on " in result["crash"]["message"] for result in (lost, needs))
    assert "exitcode  : 3 " in cluster.log(0)


@pytest.mark.nightly
def test_a_folder_that_is_not_shared_is_refused_on_every_node(cluster):
    cluster.add("healthy", (2, 2))
    cluster.start(1, 1, work=("here", "there"))

    assert cluster.wait() == [1, 1]
    assert "has another folder" in cluster.log(0)
    assert all("exitcode  : 2 " in cluster.log(node) for node in (0, 1))


@pytest.mark.nightly
def test_terminating_the_first_node_ends_the_second_and_keeps_finished_results(cluster):
    cluster.add("a-accelerate", (2, 2), (3, 1), frontend="accelerate")
    cluster.add("b-hangs", (2, 2), setup="hooks:hang")
    cluster.start(1, 1)
    wait_for((cluster.folder / "hanging").exists)
    cluster.nodes[0].terminate()

    assert 0 not in cluster.wait()
    assert {name: result["verdict"] for name, result in cluster.results().items()} == {"a-accelerate": "passed"}
    assert "exitcode  : 3 " in cluster.log(1)


@pytest.mark.nightly
def test_nodes_that_are_given_no_rank_find_one_another(cluster):
    cluster.add("healthy", (2, 2), (3, 2))
    cluster.start(1, 1, as_with_slurm=True)

    assert cluster.wait() == [0, 0]
    assert cluster.results()["healthy"]["verdict"] == "passed"


def test_several_nodes_need_a_working_folder():
    ranks = {"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}
    done = subprocess.run(
        [sys.executable, "-m", "harness", "run"], env=os.environ | ranks, capture_output=True, text=True, check=False
    )
    assert done.returncode == 2
    assert "--work must name a folder" in done.stderr
