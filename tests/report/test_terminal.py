import io
import os
import pty
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import report_samples as samples
from rich.console import Console

from harness.report import text
from harness.report.terminal import Terminal
from harness.results import Crash, Result

ESCAPE = re.compile(r"\x1b\[[0-9;?]*[a-zA-Z]")


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in ("FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")


def play(report, file, width=80, unfinished=0):
    with Terminal(Console(file=file, width=width, highlight=False)) as terminal:
        terminal.began([None] * (len(report.results) + unfinished))
        for result in report.results:  # of a case, the terminal reads only the name
            terminal.stage(result, "phase 0, training")
            terminal._live.refresh()
            terminal.finished(result, result)
    terminal.summary(report)


def log_of(report, **options):
    play(report, file := io.StringIO(), **options)
    return file.getvalue()


def bytes_on_a_pty(report, width):
    def drain():
        received = b""
        with suppress(OSError):  # how a pty ends
            while chunk := os.read(reader, 65536):
                received += chunk
        os.close(reader)
        return received.decode().replace("\r\n", "\n")

    reader, writer = pty.openpty()
    with ThreadPoolExecutor(1) as pool, os.fdopen(writer, "w", encoding="utf-8") as screen:
        output = pool.submit(drain)
        play(report, screen, width)
    return output.result()


def rows_left(output):
    """What a screen holds at the end. The progress display erases rows and moves up, and does nothing else."""
    rows = [""]
    for piece in re.split(r"(\x1b\[2K|\x1b\[1A|\n)", output):
        if piece == "\n":
            rows.append("")
        elif piece == "\x1b[1A":
            rows.pop()
        else:
            rows[-1] = "" if piece == "\x1b[2K" else rows[-1] + ESCAPE.sub("", piece).replace("\r", "")
    return rows


def test_a_log_has_each_fact_on_one_line_and_no_escapes():
    report = samples.real()
    log = log_of(report, width=30)
    lines = log.splitlines()
    assert re.fullmatch(r"failed  stock-muon  [\d.]+s", lines[0])
    assert all(f"  {line}" in lines for line in text.failure_lines(report.results[0]))
    assert "        note: the clip never fired: the largest gradient norm was 0.839, and clip is 100" in lines
    assert lines[-2].startswith("1 passing case with a note")
    assert re.fullmatch(r"1 failed, 1 passed in .*; 1,239 elements compared on DeepSpeed 0.20.3 \(cpu\)", lines[-1])
    assert not set(log) & {"\x1b", "\r"}


def test_a_log_with_forced_colours_is_neither_redrawn_nor_wrapped(monkeypatch):
    plain = log_of(samples.real(), width=30)
    monkeypatch.setenv("FORCE_COLOR", "1")
    coloured = log_of(samples.real(), width=30)
    assert {escape[-1] for escape in ESCAPE.findall(coloured)} == {"m"}
    assert ESCAPE.sub("", coloured).splitlines()[:-1] == plain.splitlines()[:-1]


@pytest.mark.parametrize("width", [50, 100])
def test_a_screen_wraps_prose_and_leaves_whole_what_is_copied(width):
    report = samples.real()
    failure = report.results[0]
    failure.replay += " --case" * 20
    output = bytes_on_a_pty(report, width)
    assert "stock-muon: phase 0, training" in output
    assert "1 of 2 done" in output
    rows = rows_left(output)
    lines = text.failure_lines(failure)
    whole = {f"  {line}" for line in lines if isinstance(line, text.Quoted)} | {f"  {line}" for line in lines[-2:]}
    assert whole <= set(rows)
    assert all(len(row) <= width and row == row.rstrip() for row in rows if row not in whole)
    first = next(at for at, row in enumerate(rows) if row.startswith("    - layers.0.weight"))
    assert re.match(r" {6}\S", rows[first + 1])
    assert " ".join(rows).split()[:-12] == log_of(report).split()[:-12]  # the same words, and no progress is left


def test_on_a_narrow_screen_a_long_name_leaves_room_for_the_stage():
    report = samples.of_verdicts("passed")
    report.results[0].name = "long" * 30
    assert "...: phase 0, training" in bytes_on_a_pty(report, 50)


@pytest.mark.parametrize("shown", [log_of, lambda report: "\n".join(rows_left(bytes_on_a_pty(report, 200)))])
def test_users_text_cannot_steer_the_terminal_or_forge_a_line(shown):
    output = shown(samples.hostile())
    assert output.replace("\n", "").isprintable()
    assert "[bold]&amp;" in output
    assert not re.search(r"^# passed", output, re.MULTILINE)


def test_the_summary_leads_with_causes_and_tells_each_in_full_once():
    summary = log_of(samples.of_several_causes()).partition("\n\n")[2]
    assert summary.splitlines()[:5] == [
        "7 failures, 3 distinct causes:",
        "  4  KeyError: 'exp_avg'",
        "     loading, in extract, convert.py:151",
        "     fix: universal",
        "     cases: both, optimizer[type=sgd], optimizer[type=lion], optimizer[type=rmsprop]",
    ]
    assert summary.count("the frames") == 1
    assert summary.count("the same cause as both") == 3
    assert "KeyError: 'exp_avg_sq'" in summary
    assert len(re.findall(r"^:1: ", summary, re.MULTILINE)) == 7


def test_the_end_of_a_log_ranks_the_fixes_and_counts_what_did_not_finish():
    report = samples.of_several_causes()
    report.interrupted = True
    *lines, last = log_of(report, unfinished=3).splitlines()[-6:]
    assert lines == [
        "7 failures, 3 distinct causes. The failures that need each fix:",
        "  4  universal",
        "  3  muon-clip",
        "  1  (no fix was found)",
        "3 of 10 cases did not finish",
    ]
    assert last.startswith("7 failed, interrupted in ")


@pytest.mark.parametrize(("verdicts", "interrupted", "_"), samples.NOT_SUCCESSES)
def test_only_a_success_ends_in_green(monkeypatch, verdicts, interrupted, _):
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert log_of(samples.of_verdicts("passed")).splitlines()[-1].startswith("\x1b[1;32m")
    assert log_of(samples.of_verdicts(*verdicts, interrupted=interrupted)).splitlines()[-1].startswith("\x1b[1;31m")


def test_a_traceback_is_cut_at_a_frame():
    lines = text.failure_lines(samples.real().results[0])
    assert next(line for line in lines if isinstance(line, text.Quoted)).lstrip().startswith('File "')


def test_a_log_is_quoted_without_its_colours_and_progress_bars():
    crash = Crash("killed", "harness", "the disk is full", log="\x1b[93mwarning\x1b[0m\r\n 10%\r100%\n")
    assert text.failure_lines(Result("case", crash=crash)) == [
        "the harness could not go on: the disk is full",
        "  warning",
        "  100%",
    ]
