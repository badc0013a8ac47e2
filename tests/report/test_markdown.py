import re

import pytest
import report_samples as samples
from markdown_it import MarkdownIt

from harness.report import markdown


def test_a_summary_has_the_verdict_the_cause_the_cure_and_the_notes():
    summary = markdown.render(samples.real())
    assert summary.startswith("## ❌ 1 of 2 cases failed\n")
    assert "- `muon-clip`: 1 failure\n- `universal`: 1 failure\n" in summary
    assert "scaled by 12.1855" in summary
    assert "replay: roundtrip run stock-muon.yaml --fixes none" in summary
    assert "- `idle-clip`: `the clip never fired" in summary


def test_a_summary_leads_with_causes():
    summary = markdown.render(samples.of_several_causes())
    assert re.findall("^### (.*)", summary, re.MULTILINE)[0] == "7 failures, 3 distinct causes"
    assert "- **4 cases**: `KeyError: 'exp_avg'`\n" in summary
    assert "- `universal`: 4 failures\n- `muon-clip`: 3 failures\n- no fix was found: 1 failure\n" in summary
    assert summary.count("the frames") == 1


@pytest.mark.parametrize(
    ("verdicts", "heading"),
    [
        (("passed", "passed"), "All 2 cases passed"),
        (("passed", "xfailed", "skipped"), "No unexpected failure in 2 cases"),
    ],
)
def test_a_success_claims_no_more_than_ran(verdicts, heading):
    assert markdown.render(samples.of_verdicts(*verdicts)).startswith(f"## ✅ {heading}\n")


@pytest.mark.parametrize(("verdicts", "interrupted", "heading"), samples.NOT_SUCCESSES)
def test_nothing_else_looks_like_a_success(verdicts, interrupted, heading):
    assert markdown.render(samples.of_verdicts(*verdicts, interrupted=interrupted)).startswith(f"## ❌ {heading}\n")


def test_users_text_stays_code():
    summary = markdown.render(samples.hostile())
    rendered = MarkdownIt("commonmark").render(summary)
    assert "&lt;img id=planted" in rendered
    outside_code = re.sub(r"<code[^>]*>[^<]*</code>", "", rendered)
    assert not re.search("planted|forged|bold", outside_code)
    assert summary.replace("\n", "").isprintable()


def test_a_summary_is_bounded_and_says_what_it_left_out():
    report = samples.nightly()
    for number, result in enumerate(report.results):
        result.name, result.reason, result.cure = "長" * 5000, "い" * 5000, [f"fix-{number}"]
        result.verdict = ["skipped", "xfailed"][number % 2] if number < 400 else result.verdict
    summary = markdown.render(report)
    assert len(summary.encode()) < 65_536
    left_out = re.search(r"### 400 failures, 400 distinct causes\n.*?(\d+) more are in", summary, re.DOTALL)
    assert summary.count("- **1 case**") + int(left_out[1]) == 400
