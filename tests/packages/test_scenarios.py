"""Optimizers from other packages. `make nightly-packages` installs those, and runs this folder."""

import pytest
from verdict_asserts import assert_passes

pytestmark = pytest.mark.nightly

# The first matrix is large enough for the 8-bit optimizers to quantise.
MODEL = {"type": "mlp", "sizes": [64, 128, 6]}
VECTORS = {"type": "adamw"}
FOR_ANY_SHAPE = {
    "bitsandbytes": ({"type": "bitsandbytes.optim:AdamW8bit"}, "quantises blocks"),
    "torchao": ({"type": "torchao.optim:AdamW8bit"}, "quantises blocks"),
    "soap": ({"type": "pytorch_optimizer:SOAP", "precondition_frequency": 2}, "no matrices to precondition"),
    "lamb": ({"type": "pytorch_optimizer:Lamb"}, "trust ratio is a partition's"),
    "schedule-free": ({"type": "schedulefree:AdamWScheduleFree"}, None),
}
MUONS = {
    "single-device": ([{"params": "matrices", "type": "muon:SingleDeviceMuon"}, VECTORS], 2),
    "distributed": ([{"params": "matrices", "type": "muon:Muon"}, VECTORS], 1),
    "with-adam": (
        [
            {"params": "matrices", "type": "muon:SingleDeviceMuonWithAuxAdam", "use_muon": True},
            {"type": "muon:SingleDeviceMuonWithAuxAdam", "use_muon": False},
        ],
        2,
    ),
}


def restart(optimizer, zero, dp=2, **keys):
    phase = {"zero": zero, "dp": dp, "steps": 3}
    return {
        "model": MODEL,
        "optimizer": optimizer,
        "clip": 0.5,
        "phases": [phase, phase | {"resume": "native"}],
        **keys,
    }


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", FOR_ANY_SHAPE)
def test_whole_parameters_pass(run_scenario, name, precision):
    assert_passes(run_scenario(**restart(FOR_ANY_SHAPE[name][0], 0, precision=precision)))


@pytest.mark.parametrize("name", FOR_ANY_SHAPE)
def test_in_partitions_the_state_survives_and_the_reference_says_what_changed(run_scenario, name):
    optimizer, finding = FOR_ANY_SHAPE[name]
    # Each partition then has a whole number of torchao's blocks.
    result = run_scenario(**restart(optimizer, 2, model=MODEL | {"frozen": "vectors", "sizes": [64, 128, 8]}))
    assert {check.name for check in result.checks if check.passed} >= {"restore", "continue"}, result.crash
    if finding is None:
        assert_passes(result)
    else:
        assert finding in result.failed_checks[0].differences[0].diagnosis


@pytest.mark.parametrize("resume", ["universal", "direct"])
@pytest.mark.parametrize("name", FOR_ANY_SHAPE)
def test_whole_parameters_move_to_other_ranks(run_scenario, name, resume):
    phases = [{"zero": 0, "dp": 2}, {"zero": 0, "dp": 1, "steps": 1, "resume": resume}]
    assert_passes(run_scenario(model=MODEL, optimizer=FOR_ANY_SHAPE[name][0], phases=phases))


@pytest.mark.parametrize("name", MUONS)
def test_keller_jordans_muon(run_scenario, name):
    optimizer, ranks = MUONS[name]
    assert_passes(run_scenario(**restart(optimizer, 0, ranks)))


def test_a_muon_that_shares_its_matrices_among_ranks_loses_momentum_in_a_zero0_save(run_scenario):
    model = {"type": "mlp", "sizes": [8, 8, 8]}  # gloo gathers only tensors of one shape
    result = run_scenario(**restart(MUONS["distributed"][0], 0, checks=["restore"], model=model))
    assert ("layers.1.weight", "momentum_buffer") in {(one.param, one.state) for one in result.checks[0].differences}
