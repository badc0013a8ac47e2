"""Optimizers whose state is not element-wise get their right verdict, in the right words."""

import pickle

import pytest
import torch
from verdict_asserts import assert_passes

from fixtures.faults.fault import run
from harness.state.forms import form_of
from harness.state.values import parts_of
from scenarios.optimizers.unusual import Average

UNUSUAL = "scenarios.optimizers.unusual"
OFFLOAD = {"deepspeed": {"zero_optimization": {"offload_optimizer": {"device": "cpu"}}}}
FINDINGS = {
    "adafactor": "Adafactor is no longer factored",
    "lamb": "Lamb's trust ratio is a partition's",
    "transformers.optimization:Adafactor": "Adafactor is no longer factored",
    f"{UNUSUAL}:Preconditioned": "Preconditioned has no matrices to precondition",
    f"{UNUSUAL}:Quantised": "Quantised quantises blocks that run across parameters, and small parameters too",
}


def restart(optimizer, zero, **keys):
    phase = {"zero": zero, "dp": 2, "steps": 2}
    options = {"relative_step": False} if optimizer.startswith("transformers") else {}
    group = {"type": optimizer, "lr": 0.01, **options}
    return {"optimizer": group, "clip": 0.1, "phases": [phase, phase | {"resume": "native"}], **keys}


def nightly(*values):
    return pytest.param(*values, marks=pytest.mark.nightly)


@pytest.mark.parametrize(
    ("optimizer", "zero"),
    [("lamb", 1), (f"{UNUSUAL}:Quantised", 3), *(nightly(name, zero) for name in FINDINGS for zero in (1, 2, 3))],
)
def test_partitions_are_named_as_the_cause_and_the_restart_is_still_checked(session, optimizer, zero):
    result = run(session, restart(optimizer, zero))
    assert [(check.name, check.passed) for check in result.checks] == [
        ("reference", False),
        ("restore", True),
        ("continue", True),
        ("reference", False),
    ]
    for check in result.failed_checks:
        (found,) = check.differences
        assert found.diagnosis == f"ZeRO-{zero} hands the optimizer flat partitions, so {FINDINGS[optimizer]}"


@pytest.mark.nightly
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("optimizer", [*FINDINGS, "lion", f"{UNUSUAL}:Boxed"])
def test_whole_parameters_pass(session, optimizer, precision):
    assert_passes(run(session, restart(optimizer, 0, precision=precision)))


@pytest.mark.parametrize(
    ("optimizer", "stages", "state"),
    [
        ("adafactor", (0, 2), "_var"),
        nightly("adafactor", (2, 0), "variance"),
        nightly(f"{UNUSUAL}:Preconditioned", (0, 3), "sides"),
        nightly(f"{UNUSUAL}:Quantised", (2, 2), "scales"),
    ],
)
@pytest.mark.parametrize("resume", ["universal", nightly("direct")])
def test_a_move_that_cannot_keep_a_state_is_refused_by_name(session, optimizer, stages, state, resume):
    phases = [{"zero": stages[0], "dp": 2, "steps": 1}, {"zero": stages[1], "dp": 1, "steps": 1, "resume": resume}]
    result = run(session, {"optimizer": {"type": optimizer}, "phases": phases, "checks": ["restore"]})
    assert result.verdict == "failed"
    assert state in result.crash.message


def test_a_fault_in_an_element_wise_class_is_not_blamed_on_partitions(session):
    keys = restart(f"{UNUSUAL}:Boxed", 2, setup="fixtures.faults.unusual_state:an_objects_tensor_decays")
    first = run(session, keys).failed_checks[0].differences[0]
    assert (first.state, first.diagnosis) == ("average.total", "scaled by 0.999")


class SkipsDoubles(torch.optim.Optimizer):
    """As bitsandbytes does, it silently does nothing with a state in fp64."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for weight in (weight for group in self.param_groups for weight in group["params"]):
            self.state[weight].setdefault("total", torch.zeros_like(weight))
            if weight.dtype == torch.float32:
                weight.sub_(self.state[weight]["total"].add_(weight.grad), alpha=self.defaults["lr"])


def a_longer_step(phase, rank):
    from fixtures.faults.tampering import after_initialising

    after_initialising(lambda engine: engine.basic_optimizer.defaults.update(lr=0.0101))


def test_a_class_that_skips_fp64_does_not_widen_the_bounds(session):
    keys = {"optimizer": {"type": f"{__name__}:SkipsDoubles", "lr": 0.01}, "phases": {"zero": 0, "dp": 1, "steps": 1}}
    assert_passes(run(session, keys))
    result = run(session, keys | {"setup": f"{__name__}:a_longer_step"})
    assert result.failed_checks[0].differences[0].state == "fp32"


def test_lions_stand_in_kernel_and_its_drift_are_said(session):
    model = {"type": "tensors", "shapes": [[4], [3]], "unused": "tensors.1.weight"}
    result = run(session, {"model": model, "optimizer": {"type": "lion"}, "phases": {"zero": 1, "dp": 1, "steps": 1}})
    assert_passes(result)
    assert result.not_compared == ["the CUDA kernel of FusedLion: DeepSpeed's class ran with one in PyTorch"]
    assert any("even where its gradient and its momentum are zero" in warning for warning in result.warnings)


@pytest.mark.nightly
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_compiled_lion_moves(session, precision):
    phases = [
        {"zero": 2, "dp": 2} | OFFLOAD,
        {"zero": 3, "dp": 1} | OFFLOAD,
        {"zero": 1, "dp": 2},
        {"zero": 2, "dp": 1} | OFFLOAD,
    ]
    keys = {"optimizer": {"type": "lion", "weight_decay": 0.1}, "precision": precision, "clip": 0.1, "phases": phases}
    assert_passes(run(session, keys))


def test_a_form_gives_the_state_back_with_other_tensors():
    value = {"pair": (Average(torch.ones(2), 3), []), 5: torch.zeros(1)}
    parts = dict(parts_of("x", value))
    form = pickle.loads(pickle.dumps(form_of("x", value, parts)))
    filled = form.filled(lambda name: parts[name].double() + 1)
    assert (filled["pair"][0].total.tolist(), filled["pair"][0].count, filled["pair"][1]) == ([2, 2], 3, [])
    assert filled[5].dtype == torch.float64
