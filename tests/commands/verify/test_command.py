"""`roundtrip verify` as a user calls it, and scripts that give it nothing to compare."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from command_runs import ROUNDTRIP, assert_all_end, wait_until
from script_runs import copy_scripts, verify

import harness
from harness.commands.verify.request import Request, words_of

# It leaves a process in a session of its own, as launchers do, and then never steps.
HANGS = """
import os, pathlib, subprocess, sys, time
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(900)"], start_new_session=True)
pids = pathlib.Path(__file__).with_name("pids")
pids.with_suffix(".part").write_text(f"{os.getpid()} {child.pid}")
pids.with_suffix(".part").rename(pids)
time.sleep(float(sys.argv[2]))
"""


def command_for(folder, source, *words):
    (folder / "script.py").write_text(source)
    return [sys.executable, str(folder / "script.py"), "{out}", *words]


def result_of(command, folder, **options):
    report = harness.verify(command, work=folder / "work", **options)
    return report.exit_status, report.results[0]


def losses_in(log):
    return [line.split()[-2:] for line in log.read_text().splitlines()]


def test_a_healthy_script_passes_and_runs_as_it_does_alone(tmp_path):
    edits = {'(args.out / f"rank{rank}.log")': 'Path(os.environ["LOG"])', "step = 0\n": "step = 0\nUSERS_OWN\n"}
    script = copy_scripts(tmp_path, "plain", edits)
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("import builtins\nbuiltins.USERS_OWN = True\n")
    paths = os.pathsep.join([str(tmp_path / "site"), *filter(None, [os.environ.get("PYTHONPATH")])])

    def run(log, *words):
        environment = os.environ | {"PYTHONPATH": paths, "LOG": str(tmp_path / log)}
        done = subprocess.run(words, env=environment, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    files = ["--json", tmp_path / "report.json", "--html", tmp_path / "report.html", "--work", tmp_path / "work"]
    output = run("watched", *ROUNDTRIP, "verify", "--fixes", *files, "--", sys.executable, script, "{out}")
    assert output.startswith("passed  plain.py") or "\npassed  plain.py" in output
    assert "no fix was applied" in output
    assert "last.pt saved_time: not the same, but that is a time" in output
    report = json.loads((tmp_path / "report.json").read_text())
    assert "deepspeed" not in report["environment"]
    assert [(check["name"], check["passed"]) for check in report["results"][0]["checks"]] == [
        ("restore", True),
        ("continue", True),
    ]
    assert "1 case passed" in (tmp_path / "report.html").read_text()
    assert not list((tmp_path / "work").iterdir())

    (tmp_path / "alone").mkdir()
    run("unwatched", sys.executable, script, tmp_path / "alone")
    alone = losses_in(tmp_path / "unwatched")  # after steps 2, 4, 6 and so on
    assert losses_in(tmp_path / "watched") == alone[:3] + alone[1:3]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--", "python", "train.py"], "the command must have {out}"),
        (["--resume", "python train.py", "--", "python", "{out}"], "the resume command must have {out}"),
        (["--resume", "python '{out}", "--", "python", "{out}"], "no closing quotation"),
        (["--", "python", "{out}", "{checkpoint}"], "{checkpoint} belongs in the resume command"),
        (["--", "no-such-launcher", "{out}"], "no-such-launcher: there is no such program"),
        (["--fixes", "no-such-fix", "--", "python", "{out}"], "no-such-fix"),
    ],
)
def test_bad_input_is_refused(words, message):
    done = subprocess.run([*ROUNDTRIP, "verify", *words], capture_output=True, text=True, timeout=400)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_nothing_watched_is_no_pass(tmp_path):
    status, result = result_of(command_for(tmp_path, "print('trained')"), tmp_path)
    assert (status, result.checks) == (3, [])
    assert result.reason.startswith("nothing was watched in the uninterrupted run")


def test_a_crash_is_shown_with_its_first_error(tmp_path):
    status, result = result_of(command_for(tmp_path, "def load():\n    {}['step']\nload()"), tmp_path)
    assert (status, result.crash.blame) == (1, "code under test")
    assert str(result.crash) == "the uninterrupted run, before its first step: KeyError: 'step' (in load, script.py:2)"
    assert "in load" in result.crash.detail
    assert "KeyError" in (Path(result.kept) / "uninterrupted" / "output.log").read_text()
    assert shlex.split(result.replay)[-2:] == [str(tmp_path / "script.py"), "{out}"]


def test_a_bare_assertion_is_shown_with_its_statement_and_no_tensor(tmp_path):
    source = "print('tensor([0.125, 0.25])')\nsaved = 3\nassert saved == 4"
    crash = result_of(command_for(tmp_path, source), tmp_path)[1].crash
    assert crash.cause == "AssertionError, from `assert saved == 4` (in <module>, script.py:3)"
    assert crash.log.startswith("tensor([...])")


def test_a_process_that_the_script_leaves_behind_is_ended(tmp_path):
    result_of(command_for(tmp_path, HANGS, "0"), tmp_path)
    assert not any(psutil.pid_exists(int(pid)) for pid in (tmp_path / "pids").read_text().split())


def test_a_hang_is_a_failure(tmp_path):
    status, result = result_of(command_for(tmp_path, HANGS, "900"), tmp_path, timeout=1)
    assert (status, result.has_hung) == (1, True)
    assert "no step in 1 s" in result.crash.message


@pytest.mark.parametrize("end", ["kill", "terminate"])
def test_no_process_outlives_roundtrip(tmp_path, end):
    words = ["verify", "--work", tmp_path / "work", "--", *command_for(tmp_path, HANGS, "900")]
    with subprocess.Popen([*ROUNDTRIP, *words]) as roundtrip:
        wait_until((tmp_path / "pids").exists, "the script runs")
        processes = psutil.Process(roundtrip.pid).children(recursive=True)
        getattr(roundtrip, end)()
    assert len(processes) == 3
    assert_all_end(processes)


def test_a_script_that_never_saves_is_told_so(tmp_path):
    result = verify(tmp_path, edits={"        save()": "        pass", "STEPS:": "10**9:"}, give_up=5)
    assert result.verdict == "error"
    assert "and never saved: it wrote no file of tensors into {out}; --give-up" in result.reason


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("edits", "verdict", "words"),
    [
        ({"STEPS:": "0:"}, "error", "made an optimizer in the uninterrupted run, and never stepped it"),
        ({"STEPS:": "3:"}, "error", "took 3 steps, and no save came after one step and before the next"),
        ({"lr=0.01": "lr=0.0", "lr=0.02": "lr=0.0"}, "error", "no weight had changed by the save after step 3"),
        ({"+ noise": "+ torch.nan", "init_scale=4.0": "enabled=False"}, "error", "the loss is nan in step 6"),
        (
            {'step = saved["step"]': "step = STEPS"},
            "failed",
            "the resumed run: it ended without a step",
        ),
        ({'saved["sgd"]': 'saved["SGD"]'}, "failed", "the resumed run, before its first step: KeyError: 'SGD'"),
    ],
    ids=["never-steps", "saves-at-the-end", "weights-never-move", "nan", "resume-does-nothing", "resume-crashes"],
)
def test_a_script_with_nothing_to_compare_is_told_why(tmp_path, edits, verdict, words):
    result = verify(tmp_path, edits=edits)
    assert result.verdict == verdict
    assert words in (result.reason or str(result.crash))


@pytest.mark.nightly
def test_a_hung_rank_shows_its_stack(tmp_path):
    result = verify(tmp_path, edits={"def evaluate():\n": "def evaluate():\n    time.sleep(900)\n"}, timeout=30)
    assert result.crash.stage == "the uninterrupted run, after step 2"
    assert result.crash.detail.startswith("rank 0: ")
    assert "in evaluate" in result.crash.detail


def test_the_replay_quotes_the_resume_command_only_as_far_as_it_must():
    plain, awkward = ["python", "a.py", "{out}/step_{step}"], ["a b", "", "it's {out}", '{"a": 1}']
    assert "--resume 'python a.py {out}/step_{step}' --" in Request(["python", "{out}"], plain).replay()
    assert words_of(shlex.split(Request(["python", "{out}"], awkward).replay())[3]) == awkward
