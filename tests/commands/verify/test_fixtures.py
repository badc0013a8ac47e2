"""Every healthy script of fixtures/scripts passes, and every planted bug is named."""

import pytest
from script_runs import BUGS, RUNS, copy_scripts, verify

from harness.report import text

# One for each place where a parting can be found. Each run of a script costs seconds of imports.
IN_THE_TEST_COMMAND = ("second-optimizer-not-loaded", "data-starts-again", "ema-not-loaded")
LAYOUTS = {
    "ddp": ["PyTorch DP2"] * 2,
    "ddp-on-3": ["PyTorch DP3"] * 2,
    "ddp-2-to-3": ["PyTorch DP2", "PyTorch DP3"],
    "fsdp2": ["FSDP2 DP2"] * 2,
    "fsdp2-to-hsdp": ["FSDP2 DP3", "HSDP DP4 R2"],
    "trainer-fsdp2": ["FSDP2 DP2"] * 2,
    "trainer-deepspeed-to-fsdp2": ["ZeRO-2 DP2", "FSDP2 DP2"],
    "trainer-lora-deepspeed-to-fsdp2": ["ZeRO-2 DP2", "FSDP2 DP2"],
    "deepspeed": ["ZeRO-2 DP2"] * 2,
    "deepspeed-2-to-3-with-the-fixes": ["ZeRO-2 DP2", "ZeRO-3 DP3"],
    "deepspeed-to-zero3-on-one-rank": ["ZeRO-2 DP2", "ZeRO-3 DP1"],
    "deepspeed-launcher-zero3": ["ZeRO-3 DP2"] * 2,
    "pipeline": ["ZeRO-0 DP1 PP2"] * 2,
    "pipeline-partly-tied": ["ZeRO-0 DP1 PP2"] * 2,
    "pipeline-2-to-1-with-the-fixes": ["ZeRO-0 DP1 PP2", "ZeRO-0 DP2"],
    "experts": ["ZeRO-0 DP2 EP2"] * 2,
    "experts-2-to-1-with-the-fixes": ["ZeRO-0 DP2 EP2", "ZeRO-0 DP1"],
    "accelerate-launcher": ["PyTorch DP2"] * 2,
    "accelerate-2-to-3": ["PyTorch DP2", "PyTorch DP3"],
    "trainer-deepspeed": ["ZeRO-2 DP2"] * 2,
    "lightning-ddp": ["PyTorch DP2"] * 2,
}


@pytest.mark.nightly
@pytest.mark.parametrize("run", RUNS)
def test_a_healthy_script_passes(run, tmp_path):
    result = verify(tmp_path, run)
    assert result.verdict == "passed", text.failure_lines(result)
    assert result.layouts == LAYOUTS.get(run, ["PyTorch DP1"] * 2)
    assert result.exercised == {"saved_after_step": RUNS[run].get("at", 3), "steps_compared": 3}
    unseen = ("the batches", "the losses:", "the global batch", "what the script keeps")
    assert any("DDP sums more than two ranks" in item for item in result.not_compared) == (run == "ddp-on-3")
    assert any("never had a gradient" in item for item in result.not_compared) == (run == "pipeline-partly-tied")
    assert not [item for item in result.not_compared if item.startswith(unseen)]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in IN_THE_TEST_COMMAND else pytest.mark.nightly) for name in BUGS]
)
def test_a_planted_bug_is_named(name, tmp_path):
    bug = BUGS[name]
    result = verify(tmp_path, bug.get("run", "plain"), bug["edits"], at=bug.get("at", 1))
    assert result.verdict == "failed"
    assert bug["verdict"] in result.reason, text.failure_lines(result)
    assert result.failed_checks[0].differences


@pytest.mark.nightly
@pytest.mark.parametrize("name", [name for name, bug in BUGS.items() if "cured_by" in bug])
def test_a_fix_cures_the_script_without_an_edit(name, tmp_path):
    bug = BUGS[name]
    result = verify(tmp_path, bug["run"], bug["edits"], fixes=bug["cured_by"])
    assert (result.verdict, result.fixes) == ("passed", [bug["cured_by"]]), text.failure_lines(result)
    assert not [item for item in text.notes(result) if "scheduler" in item or "the global batch" in item]


@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_still_fits_its_script(name, tmp_path):
    script = copy_scripts(tmp_path, BUGS[name].get("run", "plain"), BUGS[name]["edits"])
    compile(script.read_text(), script, "exec")
