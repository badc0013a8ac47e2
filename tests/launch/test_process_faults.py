"""Faults in the ranks, on real processes. They share one fork server, which must outlive every one of them."""

import queue
import threading
from pathlib import Path

import pytest
from command_runs import ROUND_TRIP, assert_all_end, planted, recorded_processes

from harness.launch import supervision
from harness.launch.jobs import Job
from harness.report.text import failure_lines
from harness.results import Report


@pytest.fixture
def run_planted(run_scenario, tmp_path):
    return lambda plant, **keys: run_scenario(tmp_path, **planted(tmp_path, plant, phases=ROUND_TRIP, **keys))


def exit_status(result):
    return Report(results=[result]).exit_status


def test_a_hang_shows_every_ranks_stack_and_blames_the_one_that_is_behind(run_planted, tmp_path):
    result = run_planted("hangs", timeout=15)
    crash = result.crash
    assert (exit_status(result), crash.kind, crash.phase, crash.rank, crash.stage) == (1, "timeout", 0, 1, "setup")
    waiting, stuck = "\n".join(failure_lines(result)).split("rank 1, setup:\n")
    assert "rank 0, initialising:" in waiting
    assert "in initialize" in waiting
    assert "in hangs" in stuck
    assert_all_end(recorded_processes(tmp_path))


def test_a_rank_that_raises_has_its_own_error_shown(run_planted, tmp_path):
    result = run_planted("raises")
    crash = result.crash
    assert (exit_status(result), crash.kind) == (1, "exception")
    assert str(crash).startswith("phase 0, rank 1, step 1: ValueError: planted in rank 1 (in _raise, ")
    assert "in _raise" in crash.detail
    assert "the last words of rank 1" in crash.log
    assert_all_end(recorded_processes(tmp_path))


def test_a_flood_of_output_and_a_huge_message_block_no_pipe(run_planted):
    crash = run_planted("floods").crash
    assert (crash.kind, crash.rank) == ("exception", 1)
    assert crash.message.startswith("ValueError: planted \N{SNOWMAN}")
    assert len(crash.message) + len(crash.detail) + len(crash.log) < 20_000


@pytest.mark.parametrize(
    ("plant", "how", "shown"),
    [
        ("killed", "was killed by SIGKILL", "lack of memory"),
        ("segfaults", "was killed by SIGSEGV", "in string_at"),
        ("exits", "exited with status 0", "step 1"),
    ],
)
def test_a_rank_that_dies_is_named_and_not_the_peer_that_lost_it(run_planted, tmp_path, plant, how, shown):
    result = run_planted(plant)
    assert (exit_status(result), result.crash.kind) == (1, "killed")
    assert str(result.crash).startswith(f"phase 0, rank 1, step 1: the process {how}")
    assert shown in "\n".join(failure_lines(result))
    assert_all_end(recorded_processes(tmp_path))


def test_a_killed_converter_fails_the_scenario_and_the_first_phase_is_still_checked(run_planted):
    result = run_planted("kills_the_converter")
    assert (exit_status(result), result.crash.kind, result.crash.rank) == (1, "killed", None)
    assert [(check.name, check.passed) for check in result.checks] == [("reference", True)]


def test_a_failure_keeps_its_logs_and_checkpoints(run_planted):
    result = run_planted("fails_to_resume")
    assert (result.crash.phase, result.crash.stage) == (1, "loading")
    kept = Path(result.kept)
    assert "the last words of rank 1" in (kept / "phase1" / "train-rank1.log").read_text()
    assert len(list(kept.rglob("global_step1/*_optim_states.pt"))) == 2
    assert list(kept.rglob("global_step1_universal/**/exp_avg.pt"))


def test_a_pass_leaves_no_file_and_no_process(run_planted, session, tmp_path):
    result = run_planted("leaves_children", name="tidy")
    assert (result.verdict, result.kept, result.replay) == ("passed", None, None)
    assert not list(session.work.glob("*tidy*"))
    assert_all_end(recorded_processes(tmp_path))


def test_a_fault_of_the_harness_is_not_blamed_on_the_code_under_test(run_planted):
    result = run_planted("breaks_the_recorder")
    assert (exit_status(result), result.crash.blame, result.crash.stage) == (3, "harness", "capturing")


@pytest.mark.parametrize("plant", ["fills_the_disk_in_the_save", "fills_the_disk_in_the_conversion"])
def test_a_full_disk_is_not_blamed_on_the_code_under_test(run_planted, session, plant):
    result = run_planted(plant, name="full")
    assert (exit_status(result), result.verdict, result.kept) == (3, "error", None)
    assert result.crash.message.startswith("the disk is full")
    assert not list(session.work.glob("*-full-*"))


def test_a_peers_complaint_waits_for_a_server_that_is_too_busy_to_report_the_death(tmp_path, monkeypatch):
    """Real processes cannot be made to keep this order of events."""
    monkeypatch.setattr(supervision, "_TO_HEAR_OF_CAUSE", 0.05)
    inbox = queue.SimpleQueue()
    inbox.put({"kind": "busy"})
    complaint = {"stage": "", "blame": "harness", "message": "Connection reset by peer", "place": ""}
    inbox.put({"kind": "failed", "rank": 0, **complaint})
    threading.Timer(0.5, inbox.put, [{"kind": "ended", "rank": 1, "code": -11}]).start()
    job = Job("train", "", {}, tmp_path, timeout=60, ranks=2)
    crash = supervision.Supervision(job, inbox, lambda _: None, lambda _: None).watch().crash
    assert (crash.rank, crash.message) == (1, "the process was killed by SIGSEGV")
