"""The fuzzer on real ranks, seeded and brief. The nightly runs it long, with a new seed."""

import itertools
import json
import os
import shutil
import subprocess
import sys

import pytest
from click.testing import CliRunner

from harness.commands.fuzz import campaign
from harness.commands.fuzz.command import command
from harness.commands.fuzz.examples import examples
from harness.commands.fuzz.features import features
from harness.commands.fuzz.shrinking import signatures
from harness.errors import InputError
from harness.results import Check, Difference, Result
from harness.runner.extras import has_autoep
from harness.scenario.cases import case_of, load_file
from harness.strategies import scenarios, whole

CLIPPED_MUON = {
    "model": {"type": "tensors", "shapes": [[7], [5, 6], [3], [4, 4]], "tied": True, "frozen": ["tensors.2.weight"]},
    "optimizer": [
        {"params": ["tensors.1.weight", "tensors.3.weight"], "type": "muon", "lr": 0.01},
        {"params": ["tensors.0.weight"], "type": "adamw", "lr": 0.01, "weight_decay": 0.1},
    ],
    "scheduler": {"type": "ExponentialLR", "gamma": 0.8},
    "clip": 0.05,
    "phases": [{"zero": 2, "dp": 2, "accumulate": 2, "steps": 2}, {"zero": 2, "dp": 2, "steps": 2, "resume": "native"}],
}
HEALTHY = {"optimizer": [{"type": "sgd", "lr": 0.1}], "phases": [{"zero": 1, "dp": 1, "steps": 1}]}


def run_campaign(session, monkeypatch, out, drawn, fixes):
    monkeypatch.setattr(campaign, "examples", lambda *_: iter(drawn))
    monkeypatch.setattr(session, "keep_failed", False)
    return campaign.Campaign(session, 0, fixes, out).run(len(drawn), None, jobs=1)


def fuzz(folder, count, **environment):
    words = [sys.executable, "-m", "harness", "fuzz", "--examples", str(count), "--seed", "7", "--json", "fuzz.json"]
    done = subprocess.run(words, cwd=folder, env=os.environ | environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout, json.loads((folder / "fuzz.json").read_text())


def test_a_brief_run_with_the_fixes_needs_no_compiler_finds_nothing_and_says_what_it_reached(tmp_path):
    output, report = fuzz(tmp_path, 12, CXX="no-such-compiler")
    reached = report["features"]
    assert sum(report["verdicts"].values()) == reached["native kernels"] + reached["portable kernels"] == 12
    assert (reached["bf16"], reached["FusedAdam"], report["findings"], report["errors"]) == (6, 0, [], [])
    assert reached["a pipeline"] == reached["DeepSpeed's MoE"] + reached["AutoEP"] == 2
    assert 0 < report["closest_pass"] <= 1
    assert "reached: " in output
    assert not (tmp_path / "shrunk").exists()


@pytest.mark.nightly
def test_with_a_compiler_it_runs_and_changes_deepspeeds_kernels(tmp_path):
    _, report = fuzz(tmp_path, 60)
    assert all(report["features"][name] for name in ("FusedAdam", "DeepSpeedCPUAdam", "kernel changes"))


@pytest.mark.nightly
def test_a_failure_is_shrunk_once_to_a_file_that_replays_and_the_search_goes_on(session, monkeypatch, tmp_path):
    outcome = run_campaign(
        session, monkeypatch, tmp_path, [CLIPPED_MUON, CLIPPED_MUON | {"seed": 1}, HEALTHY], fixes=[]
    )
    (finding,) = outcome.findings
    assert (outcome.exit_status, finding.occurrences, outcome.verdicts["passed"]) == (1, 2, 1)
    assert finding.result.cure == ["muon-clip"]
    (case,) = load_file(tmp_path / finding.file)
    shrunk = case.scenario
    assert (len(shrunk.model.shapes), shrunk.scheduler, shrunk.fixes) == (1, None, [])
    assert [(phase.dp, phase.steps, phase.accumulate) for phase in shrunk.phases] == [(1, 1, 1)]
    assert signatures(session.run(case)) == {finding.signature}


def test_a_failure_that_does_not_come_again_is_given_no_cure(session, monkeypatch, tmp_path):
    results = iter([Result("case", "failed", checks=[Check("restore", 1, True, 1, False, [Difference("a", "step")])])])
    monkeypatch.setattr(session, "run", lambda case: next(results, Result(case.name, "passed")))
    (finding,) = run_campaign(session, monkeypatch, tmp_path, [CLIPPED_MUON], fixes=[]).findings
    assert (finding.repeatable, finding.result.cure) == (False, [])


@pytest.mark.parametrize("minutes", ["nan", "inf", "0"])
def test_minutes_that_are_no_length_of_time_are_refused(minutes):
    said = CliRunner().invoke(command, ["--minutes", minutes, "--examples", "1"])
    assert said.exit_code == 2 and "Invalid value for '--minutes'" in said.output


def test_a_scenario_that_needs_another_op_is_prepared_first(session, monkeypatch, tmp_path):
    lion = HEALTHY | {"optimizer": [{"type": "lion", "lr": 0.1}]}
    offloaded = lion | {"deepspeed": {"zero_optimization": {"offload_optimizer": {"device": "cpu"}}}}
    prepared = []
    monkeypatch.setattr(session, "environment", {"device": "cpu"})
    monkeypatch.setattr(session, "prepare", prepared.extend)
    monkeypatch.setattr(session, "run", lambda case: Result(case.name, "passed"))
    run_campaign(session, monkeypatch, tmp_path, [lion, lion | {"seed": 1}, offloaded], fixes=[])
    assert [bool(case.scenario.deepspeed) for case in prepared] == [False, True]


def test_an_error_of_the_harness_is_not_shrunk_and_is_no_finding(session, monkeypatch, tmp_path):
    prepare = session.prepare

    def prepare_and_lose_the_folder(cases):
        prepare(cases)
        (tmp_path / "file").touch()
        monkeypatch.setattr(session, "work", tmp_path / "file" / "work")

    monkeypatch.setattr(session, "prepare", prepare_and_lose_the_folder)
    monkeypatch.setattr(campaign, "shrink", lambda *_: pytest.fail("an error was shrunk"))
    outcome = run_campaign(session, monkeypatch, tmp_path, [CLIPPED_MUON], fixes=[])
    assert (outcome.exit_status, outcome.findings, len(outcome.errors)) == (3, [], 1)
    assert len(load_file(tmp_path / outcome.errors[0].file)[0].scenario.phases) == 2


@pytest.mark.nightly
def test_the_scenarios_reach_every_feature():
    reached = [features(case_of(example)[0].scenario) for example in itertools.islice(examples(0, max_ranks=4), 480)]
    missed = {name for name in reached[0] if not any(found[name] for found in reached)}
    assert missed == (set() if has_autoep() else {"AutoEP"})
    if shutil.which("c++"):
        assert sum(found["native kernels"] for found in reached) > len(reached) / 2


@pytest.mark.parametrize(
    ("kind", "wanted"),
    [
        ("zero", lambda phase: "zero" in phase),
        ("experts", lambda phase: "ep" in phase),
        ("pipelines", lambda phase: "pp" in phase),
        ("engines", lambda phase: "engine" in phase),
    ],
)
def test_a_seed_repeats_and_draws_only_the_kind_that_is_asked_for(kind, wanted):
    drawn = list(itertools.islice(examples(0, 4, [kind]), 2))
    assert drawn[0] == next(examples(0, 4, [kind]))
    assert all(any(map(wanted, example["phases"])) for example in drawn)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"kind": "expert"}, "experts"),
        ({"kind": "pipelines", "max_ranks": 1}, "need 2 ranks, and the most is 1"),
        ({"kind": "engines", "precision": "fp16"}, "run in fp32 or bf16, not in fp16"),
    ],
)
def test_a_kind_that_cannot_be_drawn_is_refused(arguments, cause):
    with pytest.raises(InputError, match=cause):
        scenarios(**arguments)


def test_front_ends_that_are_not_installed_are_not_drawn(monkeypatch):
    monkeypatch.setattr(whole, "is_installed", lambda *_: False)
    assert not any("frontend" in example for example in itertools.islice(examples(0, 4, ["zero"]), 80))
