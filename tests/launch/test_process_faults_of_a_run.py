"""Faults that strike a whole run: its fork server, the command itself, or its surroundings."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from command_runs import (
    ROUND_TRIP,
    TINY,
    Command,
    alive,
    assert_all_end,
    finish,
    planted,
    recorded_processes,
    verdicts,
    wait_until,
    write_scenario,
)

RUN = ("run", "--device", "cpu", "--json", "report.json")


def write_suite(folder, **scenarios):
    return [write_scenario(folder, name, keys) for name, keys in scenarios.items()]


@pytest.mark.nightly
def test_a_dead_fork_server_and_a_full_disk_cost_only_their_own_scenarios(tmp_path):
    full = planted(tmp_path, "fills_the_disk_in_the_save", phases=ROUND_TRIP)
    files = write_suite(tmp_path, before=TINY, killer=planted(tmp_path, "kills_the_server"), full=full, after=TINY)
    command = finish(tmp_path, *RUN, *files)
    assert verdicts(command.report()) == {"before": "passed", "killer": "error", "full": "error", "after": "passed"}
    assert command.status == 3
    assert "the fork server died" in command.output
    assert "the disk is full" in command.output
    assert_all_end(recorded_processes(tmp_path))


@pytest.mark.nightly
def test_a_dead_fork_server_does_not_cost_the_scenario_that_ran_beside(tmp_path):
    killer, bystander = planted(tmp_path, "kills_the_server_under_a_bystander"), planted(tmp_path, "stands_by")
    command = finish(tmp_path, *RUN, "-j", 2, *write_suite(tmp_path, killer=killer, bystander=bystander, after=TINY))
    assert_all_end(recorded_processes(tmp_path))
    assert verdicts(command.report()) == {"killer": "error", "bystander": "passed", "after": "passed"}
    assert command.status == 3


@pytest.fixture
def hanging_run(tmp_path):
    """A run whose first case has passed, whose second hangs and whose third has not begun; and its descendants."""
    files = write_suite(tmp_path, first=TINY, second=planted(tmp_path, "hangs", phases=ROUND_TRIP), third=TINY)
    with Command(tmp_path, *RUN, *files, preexec_fn=hear_ctrl_c) as command:
        command.wait_until((tmp_path / "hanging").exists, "the second case hangs")
        command.wait_until(lambda: len(command.descendants()) == 5, "a server, two ranks and two children are left")
        yield command, command.descendants()


def hear_ctrl_c():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background job ignores it


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "sigterm"])
def test_an_interrupted_run_reports_what_had_finished(hanging_run, number):
    command, descendants = hanging_run
    os.killpg(command.process.pid, number)
    assert command.status == 3
    assert not alive(descendants)
    assert (verdicts(command.report()), command.report()["interrupted"]) == ({"first": "passed"}, True)
    assert "1 passed, interrupted" in command.output
    assert "Traceback" not in command.output
    assert not command.left_on_disk


def test_a_second_signal_and_a_frozen_server_do_not_cost_the_report(hanging_run):
    command, descendants = hanging_run
    (server,) = psutil.Process(command.process.pid).children()
    server.suspend()
    command.process.send_signal(signal.SIGINT)
    wait_until(lambda: is_asked_to_stop(server), "it asks the server to stop")
    command.process.send_signal(signal.SIGTERM)
    assert command.status == 3
    assert verdicts(command.report()) == {"first": "passed"}
    assert_all_end(descendants)


def is_asked_to_stop(frozen):
    try:
        lines = Path(f"/proc/{frozen.pid}/status").read_text().splitlines()
    except OSError:  # it has been killed already
        return True
    return any(int(line.split()[1], 16) >> (signal.SIGTERM - 1) & 1 for line in lines if line.startswith("ShdPnd:"))


def test_a_run_that_is_killed_outright_takes_its_processes_with_it(hanging_run):
    command, descendants = hanging_run
    command.process.kill()
    assert_all_end(descendants)
    assert "passed  first" in command.output


def test_ctrl_c_while_the_server_starts(tmp_path):
    with Command(tmp_path, *RUN, *write_suite(tmp_path, only=TINY), preexec_fn=hear_ctrl_c) as command:
        command.wait_until(command.descendants, "the server starts")
        (server, *_) = command.descendants()
        command.wait_until(lambda: server.cpu_times().user > 0.2, "the server imports")
        os.killpg(command.process.pid, signal.SIGINT)
        assert (command.status, command.report()["results"]) == (3, [])
    assert not alive([server])
    assert not command.left_on_disk


@pytest.mark.nightly
def test_two_suites_at_once_share_a_working_folder(tmp_path):
    file = write_scenario(tmp_path, "same", planted(tmp_path, "meets_the_other_suite", phases=ROUND_TRIP))
    run = ("run", "--device", "cpu", file, "--work", "work")
    with Command(tmp_path, *run, name="one") as one, Command(tmp_path, *run, name="other") as other:
        assert (one.status, other.status) == (0, 0), one.output + other.output
    assert len(list(tmp_path.glob("server-*"))) == 2
    assert not list((tmp_path / "work").iterdir())


def test_output_that_cannot_be_written_is_status_3(tmp_path):
    file = write_scenario(tmp_path, "only", TINY)
    with Path("/dev/full").open("w") as full:
        command = finish(tmp_path, "validate", file, stdout=full)
        assert (command.status, command.output.count("\n")) == (3, 1)
        assert "the disk is full" in command.output
        assert finish(tmp_path, "validate", file, stdout=full, stderr=full).status == 3
    with Command(tmp_path, "validate", file, stdout=subprocess.PIPE) as command:
        command.process.stdout.close()
        assert (command.status, command.output) == (3, "")


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
@pytest.mark.parametrize(
    ("later_compiler", "status"),
    [("echo planted failure; exit 1", 3), (":", 0)],
    ids=["reaches-the-compiler", "compiles-and-passes"],
)
@pytest.mark.nightly
def test_a_killed_build_does_not_hang_a_later_run(tmp_path, later_compiler, status):
    compiler, mark = tmp_path / "c++", tmp_path / "compiling"

    def compile_with(commands):
        real = shlex.quote(shutil.which("c++"))
        compiler.write_text(f'#!/bin/sh\ncase " $* " in *" -c "*) {commands};; esac\nexec {real} "$@"\n')
        compiler.chmod(0o755)

    file = write_scenario(tmp_path, "native", TINY | {"kernels": "native"})
    env = {"CXX": str(compiler), "ROUNDTRIP_CACHE": str(tmp_path / "cache")}
    compile_with(f"touch {shlex.quote(str(mark))}; sleep 900")
    with Command(tmp_path, *RUN, file, env=env) as command:
        command.wait_until(mark.exists, "the compiler runs")
        descendants = command.descendants()
        command.process.kill()
    assert_all_end(descendants)
    assert list((tmp_path / "cache").rglob("lock")), "torch's own lock file is what would hang the next build"

    compile_with(later_compiler)
    command = finish(tmp_path, *RUN, file, env=env)
    assert command.status == status, command.output
    assert ("1 passed" if status == 0 else "compiling fused_adam") in command.output


SIGNAL_AT_EXIT = """
import os, signal, sys
from harness.cli import main

class Late:
    def __del__(self, kill=os.kill, pid=os.getpid(), number=int(signal.SIGTERM)):
        kill(pid, number)

late, sys.argv = Late(), ["roundtrip", "--help"]
main()
"""


def test_a_signal_as_python_exits_does_not_replace_the_status():
    assert subprocess.run([sys.executable, "-c", SIGNAL_AT_EXIT], capture_output=True, timeout=60).returncode == 0
