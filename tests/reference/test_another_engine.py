"""The reference on another engine: plain PyTorch in this process, with a parameter of two stretches."""

from types import SimpleNamespace

import pytest
import torch

from harness.scenario.cases import case_of
from harness.state.names import GRADIENT, GROUP, MASTER, WORKING
from harness.state.records import Moment
from harness.state.snapshot import Snapshot, group_options
from harness.workers.predictor import Predictor
from harness.workload.optimizers import build_optimizer
from harness.workload.tasks import Task

LARGE, UNUSED = "tensors.0.weight", "tensors.2.weight"
MODEL = {"type": "tensors", "shapes": [[520, 520], [5], [3, 3]], "unused": UNUSED}
OTHER_KERNELS = ({"type": "adamw", "fused": True}, {"type": "nadam"})


def semantics(steps_unused_parameters=False):
    return SimpleNamespace(
        steps_unused_parameters=steps_unused_parameters,
        partitioning=None,
        reports_gradient_norm=False,
        next_values=lambda *_: {},
        loss_scale=lambda _: 1.0,
        skipped_steps=lambda _: 0,
    )


def second_step(folder, **optimizer):
    keys = {"model": MODEL, "optimizer": optimizer, "batch": 2, "phases": {"zero": 0, "dp": 1}}
    scenario = case_of(keys)[0].scenario
    task = Task(scenario, folder)
    model = task.build_model(0)
    stepper = build_optimizer(scenario, scenario.optimizer[0], list(model.parameters()))
    states = []
    for step in (1, 2):
        stepper.zero_grad()
        loss = task.loss(model, task.micro_batches(step, scenario.phases[0])[0][0])
        loss.backward()
        stepper.step()
        values = group_options(0, stepper.param_groups[0])
        for name, weight in model.named_parameters():
            own = {MASTER: weight, WORKING: weight, **stepper.state.get(weight, {})}
            values |= {(name, state): value.detach().clone() for state, value in own.items()} | {(name, GROUP): 0}
        states.append(Snapshot(values))
    gradients = {(name, GRADIENT): weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    return scenario, states[0], Moment(states[1], Snapshot(gradients), [], False, loss.item(), [])


def compared(scenario, before, after, folder, **declared):
    return Predictor(scenario, folder, "cpu").check(semantics(**declared), 0, 2, 1, before, after).comparison


@pytest.mark.parametrize(
    "optimizer", [{"type": "adamw"}, *(pytest.param(own, marks=pytest.mark.nightly) for own in OTHER_KERNELS)]
)
def test_every_element_is_compared_and_one_wrong_one_is_found(tmp_path, optimizer):
    scenario, before, after = second_step(tmp_path, **optimizer)
    healthy = compared(scenario, before, after, tmp_path)
    assert healthy.passed, healthy.differences
    assert healthy.elements // 520**2 == 5  # the gradient, both weights and both moments
    assert 0 < healthy.worst <= 1
    for state, index in (("exp_avg", [519, 519]), ("exp_avg_sq", [400, 1])):
        tensor = after.state[LARGE, state]
        right = tensor[tuple(index)].item()
        tensor[tuple(index)] += 1e-3 * tensor.abs().max()
        (found,) = compared(scenario, before, after, tmp_path).differences
        assert (found.param, found.state, found.index, found.count) == (LARGE, state, index, 1)
        tensor[tuple(index)] = right


def test_a_large_parameter_with_a_state_too_few_or_too_many_differs(tmp_path):
    scenario, before, after = second_step(tmp_path, type="adamw")
    after.state.values[LARGE, "sum"] = after.state.values.pop((LARGE, "exp_avg"))
    found = compared(scenario, before, after, tmp_path).differences
    assert {(one.state, one.kind) for one in found} == {("exp_avg", "missing"), ("sum", "extra")}


def test_an_unused_parameter_is_held_to_what_the_engine_declares(tmp_path):
    scenario, before, after = second_step(tmp_path, type="adamw", weight_decay=0.1)
    stepped = compared(scenario, before, after, tmp_path, steps_unused_parameters=True)
    assert {found.param for found in stepped.differences} == {UNUSED}
    after.state[UNUSED, MASTER].mul_(0.9999)
    assert [found.param for found in compared(scenario, before, after, tmp_path).differences] == [UNUSED]


def test_a_kernel_that_holds_beta_in_fp32_may_still_round_its_result(tmp_path):
    """Its 1 - beta is off by a part in 100,000. Here that is just under the two spacings that storing may cost."""
    scenario, before, after = second_step(tmp_path, type="adamw")
    name, beta, spacing = "tensors.1.weight", torch.tensor(0.999).item(), torch.finfo(torch.float32).eps
    square = after.gradients[name, GRADIENT].double().square()
    old = before[name, "exp_avg_sq"].copy_(square * (beta - 0.999) / (1.7 * spacing)).double()
    exact, aimed_at = 0.999 * old + 0.001 * square, beta * old + (1 - beta) * square
    assert ((exact - aimed_at) / exact / spacing).min() > 1

    def differs(value):
        after.state.values[name, "exp_avg_sq"] = value
        return "exp_avg_sq" in {found.state for found in compared(scenario, before, after, tmp_path).differences}

    assert not differs(aimed_at * (1 - 1.9 * spacing))
    assert differs(aimed_at * (1 - 1e-4))


def test_a_gpu_that_cannot_be_used_leaves_the_reference_to_the_cpu(tmp_path):
    scenario, before, after = second_step(tmp_path, type="sgd")
    predictor = Predictor(scenario, tmp_path, f"cuda:{torch.cuda.device_count()}")
    assert predictor.check(semantics(), 0, 2, 1, before, after).comparison.passed
    (note,) = predictor.notes
    assert note.startswith("the reference ran on the CPU, since on the GPU it raised")
