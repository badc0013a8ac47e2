"""Bounds are measured, so a model could widen them until anything passes. It must not pass in silence."""

import re
from pathlib import Path

import pytest
import torch

from fixtures.faults import hosts, ladder
from fixtures.faults.fault import ROOT, run
from harness.state.records import read_moment

nightly = pytest.mark.nightly


def summing_for_mean(session, model, precision):
    custom = {"type": "custom", "build": f"fixtures.faults.awkward:{model}", "batch": "fixtures.faults.awkward:batch"}
    keys = {"model": custom, "optimizer": {"type": "adamw"}, "phases": hosts.TRAINING["phases"], "precision": precision}
    return run(session, keys | {"setup": "fixtures.faults.reduction:sum_for_mean"})


@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp32", marks=nightly)])
@pytest.mark.parametrize("model", ["faint", pytest.param("kinked", marks=nightly)])
def test_tiny_gradients_and_kinks_hide_no_fault(session, model, precision):
    result = summing_for_mean(session, model, precision)
    assert [check.name for check in result.failed_checks] == ["reference"]


@pytest.mark.parametrize("precision", ["fp32", pytest.param("bf16", marks=nightly)])
def test_a_model_that_drowns_its_gradient_cannot_pass(session, precision):
    result = summing_for_mean(session, "chaotic", precision)
    assert result.verdict == "error"
    assert "cannot tell this model's gradient from zero" in result.reason


@nightly
def test_a_model_with_no_gradient_is_reported(session):
    assert any("every gradient was zero" in warning for warning in summing_for_mean(session, "dead", "fp32").warnings)


def test_a_step_below_the_weights_rounding_is_reported(session):
    result = run(
        session, hosts.TRAINING | {"optimizer": [{"params": "matrices", "type": "adamw", "lr": 1e-14}, {"type": "sgd"}]}
    )
    assert result.warnings == ["group 0's steps are too small to tell from the rounding of its weights"]


# The sensitivities that the manual claims, on both kinds of kernel.
CLAIMED = {
    "adamw": {"fp32": 2e-4, "bf16": 2e-4},
    "muon": {"fp32": 5e-6, "bf16": 5e-4},
    "muon_standard": {"fp32": 5e-6, "bf16": 5e-4},
    "newton_schulz": {"fp32": 1e-4, "bf16": 1e-4},
    "clip": {"fp32": 2e-6, "bf16": 1e-2},
}


@nightly
@pytest.mark.parametrize(("kernels", "precision"), ladder.COLUMNS)
@pytest.mark.parametrize("fault", ladder.LADDERS, ids=lambda fault: fault.name)
def test_the_claimed_error_is_caught(session, fault, kernels, precision):
    result = run(session, fault.scenario(precision, CLAIMED[fault.name][precision], kernels))
    assert [check.name for check in result.failed_checks] == ["reference"]
    # It is the arithmetic that gives it away, and no setting on show.
    assert not {"lr", "clip_grad"} & {difference.state for difference in result.failed_checks[0].differences}


def test_the_manual_claims_what_is_held():
    table = (ROOT / "docs/reference/figures.md").read_text()
    rows = {
        "adamw": "AdamW's step",
        "muon": "Muon's step",
        "newton_schulz": "Newton-Schulz's result",
        "clip": "the clip factor",
    }
    for name, title in rows.items():
        held = " | ".join(f"{100 * error:.4f}".rstrip("0").rstrip(".") + "%" for error in CLAIMED[name].values())
        assert re.search(rf"^\| {title} \|.* \| {re.escape(held)} \|$", table, re.MULTILINE), name


def test_half_a_percent_in_muons_step_is_caught_with_a_gpus_newton_schulz(session):
    """Beside SGD, so that nothing has to be compiled."""
    keys = {"optimizer": [hosts.STANDARD_MUON["optimizer"][0], {"type": "sgd"}]}
    assert run(session, ladder.muon_standard.scenario("bf16", 0, "native") | keys).verdict == "passed"
    result = run(session, ladder.muon_standard.scenario("bf16", 0.005, "native") | keys)
    assert result.failed_checks[0].differences[0].state == "fp32"


@pytest.mark.parametrize(("method", "half"), [("gram", torch.float16), ("standard", torch.bfloat16)])
def test_native_newton_schulz_runs_in_a_gpus_precision_on_any_processor(session, method, half):
    optimizer = [hosts.MUON["optimizer"][0] | {"ns_method": method}, {"type": "sgd"}]
    # A planted fault makes the case keep its records.
    result = run(session, ladder.muon.scenario("fp32", 0.5, "native") | {"optimizer": optimizer})
    calls = read_moment(Path(result.kept, "phase0"), 1, 2).calls
    assert {(call.result.dtype, call.in_fp32.dtype) for call in calls} == {(half, torch.float32)}


@nightly
def test_a_loss_scale_that_is_no_power_of_two_is_within_muons_bound(session):
    keys = {"precision": "fp16", "kernels": "native", "clip": 0, "deepspeed": {"fp16": {"loss_scale": 1000}}}
    result = run(session, hosts.MUON | keys)
    assert result.verdict == "passed", result.crash or result.failed_checks
