"""Models and optimizers that are hard on the reference. Each gets its right verdict, or a clear error."""

import pytest
import torch
from verdict_asserts import assert_passes

from fixtures.faults.fault import ROOT, run
from harness.errors import ScenarioError
from harness.scenario.cases import case_of, load_file
from harness.workers.checking import new_judge
from harness.workers.orders import CheckOrder
from harness.workers.predictor import Predictor
from harness.workload.optimizers import MixedOptimizer

ONE_STEP = {"optimizer": {"type": "adamw"}, "phases": [{"zero": 1, "dp": 1, "steps": 1}]}
TORCHS_MUON = [{"params": "matrices", "type": "torch.optim.Muon"}, {"type": "adamw"}]
CUDA_RUN = ROOT / "fixtures/records/mixed-newton-schulz"


def awkward(model):
    return {"type": "custom", "build": f"fixtures.faults.awkward:{model}", "batch": "fixtures.faults.awkward:batch"}


@pytest.mark.parametrize("model", ["dropping_out", "dropping_paths", "draws_in_vain", "partly_in_fp32"])
def test_it_passes_with_sharp_bounds(session, model):
    result = run(session, ONE_STEP | {"model": awkward(model)})
    assert_passes(result)
    assert result.warnings == []


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("noisy", "the model draws random numbers"),
        ("noisy_by_python", "the model draws random numbers"),
        ("refuses_fp64", "on a CPU and in fp64, and there it raises TypeError: no doubles"),
    ],
)
def test_a_model_that_cannot_be_predicted_is_told_why(session, model, cause):
    result = run(session, ONE_STEP | {"model": awkward(model)})
    assert (result.verdict, result.failed_checks) == ("error", [])
    assert cause in result.crash.message


@pytest.mark.parametrize("model", ["shared_buffer", "split_buffer"])
def test_a_buffer_with_two_names(session, model):
    assert_passes(run(session, ONE_STEP | {"model": awkward(model), "phases": [{"zero": 1, "dp": 1, "steps": 2}] * 2}))


def test_an_optimizer_may_keep_state_in_its_group(session):
    phases = [{"zero": 0, "dp": 1, "steps": 2}, {"zero": 2, "dp": 2, "steps": 2}]
    assert_passes(run(session, {"optimizer": {"type": "fixtures.faults.awkward:GroupCounter"}, "phases": phases}))


def test_a_gradient_that_is_truly_zero_is_allowed_the_noise_of_its_terms(session):
    # A high rate saturates the softmax, and the gradient of the keys' bias is then a few roundings or none.
    keys = {"model": "transformer", "optimizer": {"type": "adamw", "lr": 0.3}, "precision": "bf16", "seed": 1}
    assert_passes(run(session, keys | {"phases": [{"zero": 2, "dp": 2, "steps": 6}, {"zero": 3, "dp": 1, "steps": 1}]}))


@pytest.mark.parametrize("groups", [TORCHS_MUON, TORCHS_MUON[:1]], ids=["beside-adamw", "alone"])
def test_torchs_muon_is_torchs_class_and_passes_where_nothing_is_flattened(session, groups):
    model = {"type": "mlp", "frozen": [] if len(groups) > 1 else ["vectors"]}
    result = run(session, {"model": model, "optimizer": groups, "phases": [{"zero": 0, "dp": 2, "steps": 2}] * 2})
    assert_passes(result)
    assert result.steps[0].lr[0] == 1e-3  # DeepSpeed's default is 0.02


def test_torchs_muon_is_refused_where_zero_flattens(session):
    with pytest.raises(ScenarioError, match="takes only matrices, and ZeRO-2 flattens"):
        run(session, {"optimizer": TORCHS_MUON, "phases": [{"zero": 0, "dp": 1}, {"zero": 2, "dp": 1}]})


def test_torchs_muon_is_refused_a_vector_by_name(session):
    with pytest.raises(ScenarioError, match=r"takes only matrices, and layers\.0\.bias is not one"):
        run(session, {"optimizer": {"type": "torch.optim.Muon"}, "phases": [{"zero": 0, "dp": 1}]})


class EagerState(torch.optim.Optimizer):
    """Makes its state only as it is built, as Adagrad does in torch 2.11."""

    def __init__(self, params, start=0):
        super().__init__(params, {})
        for weight in self.param_groups[0]["params"]:
            self.state[weight]["steps"] = start

    def step(self):
        for weight in self.param_groups[0]["params"]:
            self.state[weight]["steps"] += 1


def test_a_mix_gives_a_member_the_state_that_it_makes_as_it_is_built():
    groups = [{"params": "matrices", "type": f"{__name__}:EagerState", "start": 5}, {"type": "sgd"}]
    weight = torch.zeros(3, requires_grad=True)
    weight.grad = torch.ones(3)
    mix = MixedOptimizer([{"params": [weight], "member": 0}], case_of(ONE_STEP | {"optimizer": groups})[0].scenario)
    mix.step()
    mix.step()
    assert mix.state[weight] == {"steps": 7}


def differences_in_the_cuda_run(longer_steps_in=None):
    scenario = load_file(CUDA_RUN / "scenario.yaml")[0].scenario
    if longer_steps_in is not None:
        scenario.optimizer[longer_steps_in].lr *= 1.05
    scenario.getters = False  # that run did not ask them
    judge = new_judge(CheckOrder(scenario, CUDA_RUN, CUDA_RUN, [0]))
    for moment in ("built", "saved"):  # that run did not write these down
        judge.plans[0].moments.remove(moment)
    checks = judge.catch_up(Predictor(scenario, CUDA_RUN, "cpu"), [0]).checks
    assert {check.name for check in checks if check.elements} >= {"convert", "restore", "continue", "reference"}
    return {difference.param for check in checks for difference in check.differences}


def test_each_matrix_of_a_cuda_run_is_allowed_the_precision_of_its_own_iteration():
    assert differences_in_the_cuda_run() == set()
    # The group that iterates in fp16 is not given bf16's bound.
    assert {"tensors.5.weight", "tensors.6.weight"} <= differences_in_the_cuda_run(longer_steps_in=2)
