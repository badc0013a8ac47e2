"""`roundtrip verify` on a script with a layer for each of many optimizers from other packages."""

import shutil
import sys
from pathlib import Path

import pytest
from script_runs import ENVIRONMENT, SCRIPTS, edited, verify

import harness
from harness.report import html, text

pytestmark = pytest.mark.nightly

# By the state that must be named. Each changes one part of what was loaded, and `state` is its optimizer's.
LOSSES = {
    ("adafactor", "row_var"): 'state["row_var"][3] = 0',
    ("hf_adafactor", "exp_avg_sq_col"): 'state["exp_avg_sq_col"][3] = 0',
    ("lamb", "trust_ratio"): 'del state["trust_ratio"]',
    ("soap", "Q.1"): 'state["Q"][1] = torch.eye(WIDTH)',
    ("lookahead", "slow_params"): 'state["slow_params"].copy_(weight)',
    ("bitsandbytes", "state1"): 'state["state1"][5, 7] ^= 1',
    ("bitsandbytes", "absmax2"): 'state["absmax2"][3] = 0',
    ("bitsandbytes", "step"): 'state["step"] = 0',
    ("torchao", "exp_avg.codes"): 'state["exp_avg"].codes[5, 7] ^= 1',
    ("torchao", "exp_avg_sq.scale"): 'state["exp_avg_sq"].scale[3] = 0',
    ("schedule_free", "z"): 'state["z"].copy_(weight)',
    ("muon", "momentum_buffer"): 'state["momentum_buffer"].zero_()',
    ("in_an_object", "mean.count"): 'state["mean"].count = 0',
    ("in_an_object", "mean.total"): 'state["mean"].total.zero_()',
}
TRAINS = "for step in range("


@pytest.fixture(autouse=True)
def on_a_cpu(monkeypatch):
    for name, value in (ENVIRONMENT | {"TORCHDYNAMO_DISABLE": "1"}).items():  # torchao would compile its step
        monkeypatch.setenv(name, value)


def verify_many(folder, edits=None):
    script = edited(Path(shutil.copy(SCRIPTS / "many_optimizers.py", folder)), edits)
    return harness.verify([sys.executable, script, "{out}"], work=folder / "work")


def test_all_resume_bit_for_bit_with_nothing_left_out(tmp_path):
    (result,) = verify_many(tmp_path).results
    assert result.verdict == "passed", text.failure_lines(result)
    of_any_script = ("no step of the uninterrupted run drew from it", "neither saves nor uses in a step")
    assert [note for note in text.notes(result) if not any(words in note for words in of_any_script)] == []


def test_each_lost_part_of_a_state_is_named(tmp_path):
    lines = ["if done:", "model[0].weight.qdata[5, 7] ^= 1"]
    for (layer, _), loss in LOSSES.items():
        lines += [
            f"weight = model.{layer}.weight.detach()",
            f"state = optimizers[{layer!r}].state[model.{layer}.weight]",
        ]
        lines.append(loss)
    report = verify_many(tmp_path, {TRAINS: "\n    ".join(lines) + "\n" + TRAINS})
    (result,) = report.results
    assert result.verdict == "failed"
    found = {(own.param, own.state): own for own in result.checks[0].differences}
    assert found.keys() == {("0.weight.qdata", "frozen"), *((f"{layer}.weight", state) for layer, state in LOSSES)}
    for key in (("bitsandbytes.weight", "state1"), ("torchao.weight", "exp_avg.codes")):
        assert (found[key].count, found[key].index) == (1, [5, 7])
    assert max(len(str(own)) for own in found.values()) < 200
    assert "tensor(" not in html.render(report)


def test_a_partitions_own_state_is_compared_on_each_rank_of_deepspeed(tmp_path):
    edits = {"torch.optim.AdamW": "pytorch_optimizer.Lamb", "import task": "import pytorch_optimizer\nimport task"}
    healthy = verify(tmp_path / "healthy", "deepspeed", edits)
    assert healthy.verdict == "passed", text.failure_lines(healthy)
    loss = "if client_state and rank:\n    next(iter(optimizer.state.values()))['trust_ratio'] = 0.0\n"
    lost = verify(tmp_path / "lost", "deepspeed", edits | {"data = task": f"{loss}data = task"})
    assert {(own.state, *own.ranks) for own in lost.checks[0].differences} == {("trust_ratio", 1)}
