"""Which failures count as one cause."""

from dataclasses import replace

import pytest
import report_samples as samples
from report_samples import crashed, differing

from harness.excerpts import first_lines, last_lines
from harness.launch.jobs import tail
from harness.report.causes import causes_of
from harness.scenario.layout import Layout


def cases_by_cause(*failures):
    return [[result.name for result in cause.results] for cause in causes_of(list(failures))]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (crashed("a", "KeyError: 0", "load, engine.py:1"), crashed("b", "KeyError: 0", "load, engine.py:2")),
        (crashed("a", "KeyError: 0", "load, engine.py:1"), crashed("b", "TypeError: 0", "load, engine.py:1")),
        (crashed("a", "the process was killed by SIGBUS"), crashed("b", "the process was killed by SIGSEGV")),
        (differing("a", "exp_avg"), differing("b", "exp_avg", check="convert")),
        (differing("a", "exp_avg"), differing("b", "frozen")),
        (differing("a", "fp32", cure=["muon-tp"]), differing("b", "fp32", cure=["muon-clip"])),
        (differing("a", "fp32"), differing("b", "fp32", layout=Layout(0, 2, engine="fsdp2"))),
        (replace(samples.of_a_script().results[0], name="a"), replace(differing("b", "exp_avg"), axes=[])),
    ],
)
def test_failures_that_differ_in_kind_stay_apart(first, second):
    assert cases_by_cause(first, second, replace(first, name="c")) == [["a", "c"], ["b"]]


@pytest.mark.parametrize(("check", "causes"), [("restore", 1), ("reference", 2)])
def test_a_crash_is_a_second_cause_unless_the_checkpoint_was_damaged_before_it(check, causes):
    result = replace(differing("a", "exp_avg", check=check), crash=crashed("", "KeyError: 0", "step").crash)
    assert cases_by_cause(result) == [["a"]] * causes


def test_the_title_of_a_cause_names_no_one_cases_folder():
    errors = [f"OSError: '/scratch/roundtrip-{name}-x_7/phase0/a.pt' is missing" for name in "ab"]
    (cause,) = causes_of([crashed("", error, "load") for error in errors])
    assert cause.title == "OSError: 'phase0/a.pt' is missing"


def test_a_fix_that_cures_only_some_cases_says_how_many():
    (cause,) = causes_of([crashed("a", "KeyError", "load", ["universal"]), crashed("b", "KeyError", "load")])
    assert cause.remedies == [(("universal",), " for 1 of them")]


def test_a_real_case_that_needs_two_fixes_has_a_cause_for_each(session, run_scenario, monkeypatch):
    monkeypatch.setattr(session, "find_cures", True)
    phases = [{"zero": 0, "dp": 1, "steps": 1}]
    result = run_scenario(optimizer={"type": "adamw"}, precision="fp16", phases=phases, fixes="none")
    assert result.cure
    assert [list(cause.cures) for cause in causes_of([result])] == [[(fix,)] for fix in result.cure]


def test_output_is_cut_between_lines_or_else_between_words(tmp_path):
    (tmp_path / "log").write_text("first line\nsecond line\nthird line\n")
    assert tail(tmp_path / "log", 20) == "[...]\nthird line\n"
    assert tail(tmp_path / "log", 23) == "[...]\nsecond line\nthird line\n"
    assert (first_lines("one two three", 9), last_lines("one two three", 7)) == ("one two [...]", "[...] three")
    assert (first_lines("unbroken", 3), last_lines("unbroken", 3)) == ("unb[...]", "[...]ken")
