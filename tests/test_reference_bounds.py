"""Bounds are measured, so a model could widen them until anything passes. It must not pass in silence."""

import pytest

from fixtures.faults import hosts, ladder
from fixtures.faults.fault import run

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


@nightly
@pytest.mark.parametrize(("precision", "error"), [("fp32", 0.001), ("bf16", 0.05)])
@pytest.mark.parametrize("fault", [ladder.adamw, ladder.muon, ladder.clip], ids=lambda fault: fault.name)
def test_a_small_error_is_caught(session, fault, precision, error):
    assert [check.name for check in run(session, fault.scenario(precision, error)).failed_checks] == ["reference"]
