"""The reference takes either of two routes that rounding cannot tell apart, and no other."""

from pathlib import Path

import pytest
import torch
from verdict_asserts import assert_passes

from harness.reference.gradients import Gradients
from harness.reference.passes import Models
from harness.reference.routes import check_routes
from harness.scenario.cases import case_of
from harness.state.names import WORKING
from harness.state.snapshot import Snapshot
from harness.workload.tasks import Task

LAYER = "layers.0.moe"
ONE_ROUTE = {"model": {"type": "moe", "experts": 2, "top_k": 1}, "optimizer": {"type": "sgd"}}


def all_sent_to(expert, precision, lead):
    """The gradients of a step in which expert 0's score leads by the share `lead` for every token."""
    (case,) = case_of(ONE_ROUTE | {"precision": precision, "phases": {"zero": 0, "dp": 1}})
    task = Task(case.scenario, Path())
    weights = task.build_model(0).state_dict()
    weights["layers.0.norm.bias"].fill_(1)  # the inputs of the gate then have one sum
    weights[f"{LAYER}.deepspeed_moe.gate.wg.weight"][:] = torch.tensor([[0.125 * (1 + lead)], [0.125]])
    state = Snapshot({(name, WORKING): weight.to(task.dtype) for name, weight in weights.items()})
    routes = torch.zeros(1, 1, case.scenario.rows, 2, dtype=torch.bool)
    routes[..., expert] = True
    batches = task.micro_batches(1, case.scenario.phases[0])
    return Gradients(Models(task, torch.device("cpu")), state, batches, 0.0, 1.0, lambda _: None, {LAYER: routes})


@pytest.mark.parametrize(("precision", "lead"), [("fp32", 2**-23), ("bf16", 2**-7)])
@pytest.mark.parametrize("expert", [0, 1])
def test_the_gradient_follows_either_of_two_close_routes(expert, precision, lead):
    gradients = all_sent_to(expert, precision, lead)
    scores = gradients.exact.scores[LAYER]
    assert (scores[..., 0] > scores[..., 1]).all()
    assert check_routes(gradients).passed
    names = (f"{LAYER}.deepspeed_moe.experts.deepspeed_experts.{index}.down_proj.bias" for index in (0, 1))
    assert [bool(gradients.exact.gradients[name].any()) for name in names] == [expert == 0, expert == 1]


@pytest.mark.parametrize(("precision", "lead"), [("fp32", 1e-5), ("bf16", 2**-3)])
def test_a_route_that_is_clearly_second_fails(precision, lead):
    gradients = all_sent_to(1, precision, lead)
    gradients.measure_more()
    (difference,) = check_routes(gradients).differences
    assert (difference.param, difference.state, difference.count) == (LAYER, "routes", 24)


def test_experts_without_a_token_pass_and_are_named(run_scenario):
    result = run_scenario(
        model={"type": "moe", "experts": 8, "top_k": 1},
        optimizer={"type": "adamw"},
        batch=2,
        phases={"zero": 2, "dp": 2, "ep": 2},
    )
    assert_passes(result)
    always, sometimes = (warning for warning in result.warnings if "got no token" in warning)
    assert f"of {LAYER} and" in always
    assert "in any step" in always
    assert "in some of the steps" in sometimes
