"""Unpatched DeepSpeed resumes from our one folder at every stage, on real ranks."""

from pathlib import Path

import pytest

ADAMW = {"type": "adamw", "lr": 0.01}


def resume(run_scenario, saving, loading, **keys):
    phases = [{"dp": 2, "steps": 2, **saving}, {"dp": 3, "steps": 2, **loading}]
    return run_scenario(Path(__file__).parent, fixes="none", optimizer=ADAMW, phases=phases, **keys)


@pytest.mark.parametrize(
    ("saved", "loaded", "precision"),
    [(3, 1, "fp32"), (3, 2, "bf16"), (2, 3, "fp32"), (1, 2, "fp32"), (3, 3, "bf16"), (0, 2, "fp32")],
)
def test_stock_deepspeed_loads_our_folder(saved, loaded, precision, run_scenario):
    keys = {"precision": precision, "model": {"type": "tensors", "shapes": [[7, 5], [11], [3, 4]]}}
    result = resume(run_scenario, {"zero": saved}, {"zero": loaded}, setup="swap_converter:use_ours", **keys)
    assert result.verdict == "passed", result
    assert {check.name for check in result.checks} == {"convert", "restore", "continue", "reference"}


@pytest.mark.nightly
@pytest.mark.parametrize(("saved", "loaded"), [(2, 2), (2, 3), (3, 1)])
@pytest.mark.parametrize(("saving", "loading"), [({"tp": 2}, {}), ({}, {"tp": 2, "dp": 2})])
def test_stock_deepspeed_loads_our_folder_at_another_tp(saved, loaded, saving, loading, run_scenario):
    keys = {"model": {"type": "transformer", "layers": 1}, "setup": "swap_converter:use_ours"}
    result = resume(run_scenario, {"zero": saved, **saving}, {"zero": loaded, **loading}, **keys)
    assert result.verdict == "passed", result


def test_the_stock_converter_cannot_do_the_same(run_scenario):
    """So it is our folder that makes the others pass."""
    result = resume(run_scenario, {"zero": 0}, {"zero": 2})
    assert result.verdict == "failed"
    assert result.crash.stage == "converting with the stock converter"
