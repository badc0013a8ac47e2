"""`roundtrip check` on real ranks."""

import importlib.metadata
import json
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from packaging.version import Version

from harness.commands.check import wording
from harness.commands.check.plan import Choices, plan_check
from harness.commands.check.trial import try_plan
from harness.errors import HarnessError
from harness.runner.suite import Listener
from harness.scenario.cases import load_file

CONFIGS = Path(__file__).parents[2] / "fixtures" / "configs"


def check(folder, *arguments):
    command = [sys.executable, "-m", "harness", "check", *map(str, arguments)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=1800)


class Stages(Listener):
    def __init__(self):
        self.seen = []

    def stage(self, case, stage):
        self.seen.append(stage)


def advise(session, config, listener=None, **choices):
    return try_plan(plan_check(config, Choices(**choices)), session, listener or Listener())


def test_muon_is_told_each_fix_that_it_needs(tmp_path):
    config = CONFIGS / "zero2-muon.json"
    done = check(tmp_path, config, "--to", "zero=3,dp=1", "--model", "mlp", "--json", "r.json", "--scenario", "s.yaml")
    assert done.returncode == 1, done.stdout + done.stderr
    report = json.loads((tmp_path / "r.json").read_text())
    assert report["cure"] == ["muon-clip", "universal"]
    assert [result["verdict"] for result in report["results"]] == ["failed", "passed"]
    clipping, cure, converting, second_cure = done.stdout.partition("keep this run intact.\n")[2].splitlines()[:4]
    assert "plain PyTorch" in clipping
    assert "cure: muon-clip" in cure
    is_older = Version(importlib.metadata.version("deepspeed")) < Version("0.20.4")
    error = "KeyError: 'exp_avg'" if is_older else "expected both Adam moments or an empty state."
    assert f"{error} (in extract_zero_shards, deepspeed/checkpoint/ds_to_universal.py:" in converting
    assert "cure: universal. DeepSpeed's converter knows only Adam's state" in second_cure
    assert "frozen" not in second_cure
    assert [str(phase) for phase in load_file(tmp_path / "s.yaml")[0].scenario.phases][-1] == "ZeRO-3 DP1"


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("zero", "choices", "cause"),
    [
        ({}, {"target": {"zero": 3}}, "from ZeRO-2 does not load at ZeRO-3"),
        ({}, {"model": {"type": "mlp", "frozen": "layers.1.*"}}, "does not carry the frozen weights"),
        ({}, {"optimizer": ["NAdam"]}, "knows only Adam's state"),
        ({"stage": 3}, {"optimizer": ["AdamW"]}, "shares one step count"),
        ({"stage": 3}, {}, "gives every group the first one's options"),
        ({"round_robin_gradients": True}, {"start": {"dp": 2}, "target": {"dp": 1}}, "scrambles the weights"),
    ],
)
def test_a_fix_of_several_defects_names_the_one_that_the_run_met(session, tmp_path, zero, choices, cause):
    (config := tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": 2} | zero}))
    advice = advise(session, config, **{"start": {"dp": 1}, "model": "mlp"} | choices)
    (cure,) = [line for line in wording.verdict_lines(advice) if "cure: universal" in line]
    assert cause in cure, wording.verdict_lines(advice)


def test_a_sound_config_passes_and_the_run_met_what_it_should(session):
    advice = advise(session, CONFIGS / "zero2-adamw.json", stages := Stages())
    assert advice.report.exit_status == 0, wording.verdict_lines(advice)
    assert any("stock, phase" in stage and "fixed, phase" in stage for stage in stages.seen)
    assert advice.stock.fixes == []
    assert [note for note in advice.notes.unchecked if not note.startswith("GPU")] == []
    assert advice.stock.exercised["steps_clipped"] == advice.stock.exercised["steps"]
    assert "keeps this run's state" in wording.verdict_lines(advice)[0]


def test_the_clip_does_not_hide_a_halved_gradient(session, tmp_path):
    config = {"gradient_clipping": 1.0, "fp16": {"enabled": True}, "zero_optimization": {"stage": 1}}
    (path := tmp_path / "ds.json").write_text(json.dumps(config))
    advice = advise(session, path, start={"dp": 1}, target={})
    assert list(advice.cures) == ["loss-scale-growth"], wording.verdict_lines(advice)
    assert advice.fixed.exercised["steps_clipped"] > 0


@pytest.mark.nightly
def test_the_small_model_has_a_whole_layer_in_one_partition(session, tmp_path):
    config = {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}, "gradient_clipping": 0}
    config |= {"optimizer": {"type": "Muon", "params": {"torch_adam": True}}, "zero_optimization": {"stage": 2}}
    (path := tmp_path / "ds.json").write_text(json.dumps(config))
    advice = advise(session, path, target={})
    assert list(advice.cures) == ["muon-accumulation"], wording.verdict_lines(advice)


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("name", "stage", "runs", "said"),
    [
        ("Lion", 2, "FusedLion", "keeps this run's state"),
        ("Lamb", 0, "FusedLamb", "keeps this run's state"),
        ("Lamb", 1, "FusedLamb", "trust ratio is a partition's"),
    ],
)
def test_deepspeeds_lion_and_lamb_really_run(session, tmp_path, name, stage, runs, said):
    config = {"optimizer": {"type": name, "params": {"lr": 1e-3}}, "zero_optimization": {"stage": stage}}
    (path := tmp_path / "ds.json").write_text(json.dumps(config))
    advice = advise(session, path, model="mlp", target={})
    assert advice.stock.exercised["engines"][0]["optimizer"].endswith(runs)
    assert said in "\n".join(wording.verdict_lines(advice))


def test_a_config_that_deepspeed_refuses_has_no_cure(session, tmp_path):
    (config := tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 2, "overlap_com": true}}')
    advice = advise(session, config, start={"dp": 1})
    said = "\n".join(wording.verdict_lines(advice))
    assert (advice.report.exit_status, advice.cures) == (1, {})
    assert "overlap_com" in said
    assert "No fix cures it" in said


def test_outputs_overwrite_neither_the_config_nor_a_scenario(tmp_path):
    config = Path(shutil.copy(CONFIGS / "zero2-adamw.json", tmp_path))
    (tmp_path / "mine.yaml").write_text("mine")
    assert check(tmp_path, config, "--json", config.name).returncode == 2
    assert check(tmp_path, config, "--scenario", "mine.yaml").returncode == 2
    assert config.read_text() == (CONFIGS / "zero2-adamw.json").read_text()
    assert (tmp_path / "mine.yaml").read_text() == "mine"


def test_dry_run_prints_a_scenario_with_its_substitutions(tmp_path):
    config = CONFIGS / "zero3-auto-offload.json"
    (written := tmp_path / "s.yaml").write_text(check(tmp_path, config, "--dry-run").stdout)
    assert "fp16.initial_scale_power: 32 -> 10" in written.read_text()
    assert load_file(written)[0].scenario == plan_check(config, Choices()).case.scenario


@pytest.mark.nightly
def test_fp16_offload_runs_deepspeeds_own_adam(session):
    advice = advise(session, CONFIGS / "zero3-auto-offload.json")
    assert advice.fixed.verdict == "passed", wording.verdict_lines(advice)
    assert "DeepSpeedCPUAdam" in advice.fixed.exercised["engines"][0]["optimizer"]
    assert advice.fixed.exercised["steps_skipped"] == 1
    assert "loss-scale-growth" in advice.cures


@pytest.mark.nightly
@pytest.mark.parametrize("model", ["transformer", "llama", "gpt2"])
def test_auto_warm_up_over_muon_and_adam(session, tmp_path, model):
    scheduler = {"type": "WarmupLR", "params": {"warmup_max_lr": "auto"}}
    (config := tmp_path / "ds.json").write_text(json.dumps({"gradient_clipping": 0, "scheduler": scheduler}))
    advice = advise(session, config, model=model, optimizer=["Muon", "AdamW"], start={"zero": 2}, target={})
    assert list(advice.cures) == ["warmup-lr"], wording.verdict_lines(advice)


def test_a_config_with_a_checkpoint_writer_gets_no_verdict(tmp_path):
    config = {"gradient_clipping": 0, "zero_optimization": {"stage": 3}, "checkpoint": {"writer": {"type": "python"}}}
    (tmp_path / "ds.json").write_text(json.dumps(config))
    done = check(tmp_path, "ds.json", "--from", "dp=1", "--to", "none", "--model", "mlp", "--constant-rate")
    assert done.returncode == 3, done.stdout + done.stderr
    assert "No verdict on this config: the check left out checkpoint.writer" in done.stdout


@pytest.mark.parametrize("offload", ["none", "cpu"])
def test_a_first_verdict_comes_while_adam_compiles(session, tmp_path, monkeypatch, offload):
    """The compiler here never ends before the first verdict, and then fails."""
    verdicts, has_spoken = [], threading.Event()

    def build(op):
        assert has_spoken.wait(600)
        raise HarnessError("there is no compiler")

    def meanwhile(advice):
        verdicts.append(advice)
        has_spoken.set()

    inspect = session.inspect
    monkeypatch.setattr(session, "inspect", lambda *arguments: inspect(*arguments) or ["FusedAdamBuilder"])
    monkeypatch.setattr(session, "_build", build)
    zero = {"stage": 2, "offload_optimizer": {"device": offload}}
    (config := tmp_path / "ds.json").write_text(json.dumps({"optimizer": {"type": "AdamW"}, "zero_optimization": zero}))
    with pytest.raises(HarnessError, match="no compiler"):
        try_plan(plan_check(config, Choices(start={"dp": 1}, target={}, model="mlp")), session, Listener(), meanwhile)
    (first,) = verdicts
    assert first.exit_status == 0, wording.verdict_lines(first)
    assert first.stock.exercised["engines"][0]["optimizer"].endswith("> AdamW")
