"""Transformers models for each task. scenarios/nightly/tasks.yaml has every one in every precision."""

import pytest
import torch

from fixtures.faults.adapters import hf
from fixtures.faults.fault import ROOT, run
from harness.errors import ScenarioError
from harness.scenario.cases import case_of
from harness.workload.tasks import Task

MODELS = {
    "masked-lm": hf("bert", task="masked-lm"),
    "seq2seq": hf("t5", task="seq2seq"),
    "classification": hf("llama", task="classification"),
    "image-classification": hf("resnet", task="image-classification"),
}


def keys_for(model, **more):
    phases = [{"zero": 2, "dp": 2, "steps": 1}, {"zero": 3, "dp": 1, "steps": 1, "zero_init": True}]
    return {"model": model, "optimizer": {"type": "adamw", "lr": 1e-3}, "phases": phases, **more}


@pytest.mark.parametrize(
    ("task", "precision"),
    [
        pytest.param("masked-lm", "bf16", marks=pytest.mark.nightly),
        ("seq2seq", "fp16"),  # where ZeRO-3 alone keeps some of T5's weights in fp32
        pytest.param("classification", "fp32", marks=pytest.mark.nightly),
        ("image-classification", "bf16"),
    ],
)
def test_each_task_passes_all_four_checks_with_sharp_bounds(session, task, precision):
    result = run(session, keys_for(MODELS[task], precision=precision))
    assert result.verdict == "passed", result.crash or result.failed_checks or result.reason
    assert {check.name for check in result.checks} == {"convert", "restore", "continue", "reference"}
    assert [note for note in result.warnings if "noise" in note or "too small" in note] == []


def test_a_task_that_the_model_lacks_is_told_those_that_it_has(session):
    with pytest.raises(ScenarioError, match=r"model\.task: .* no causal-lm model of the type t5; use 'task: seq2seq'"):
        run(session, keys_for(hf("t5")))


def gradient(task, model, phase):
    batches = [batch for own in task.micro_batches(1, phase) for batch in own]
    loss = sum(task.loss(model, tuple(c.double() if c.is_floating_point() else c for c in batch)) for batch in batches)
    parts = torch.autograd.grad(loss / len(batches), list(model.parameters()))
    return torch.cat([part.flatten() for part in parts])


@pytest.mark.nightly  # these import Transformers into the tests' own process
@pytest.mark.parametrize("name", ["masked-lm", "seq2seq", "classification"])
def test_the_gradient_does_not_depend_on_the_layout(name):
    task = Task(case_of(keys_for(MODELS[name]))[0].scenario, ROOT)
    model = task.build_model(0).double()
    split, whole = (gradient(task, model, phase) for phase in task.scenario.phases)
    assert (split - whole).norm() < 1e-5 * whole.norm()


@pytest.mark.nightly
@pytest.mark.parametrize(
    "model",
    [
        MODELS["seq2seq"],
        MODELS["seq2seq"] | {"config": MODELS["seq2seq"]["config"] | {"gradient_checkpointing": True}},
        MODELS["image-classification"],
    ],
    ids=["relu", "relu-recomputed", "max-pool"],
)
def test_the_gradient_has_no_jump(model):
    """Along a line through the weights, each small move changes the gradient by about as much as the last."""
    task = Task(case_of(keys_for(model))[0].scenario, ROOT)
    built = task.build_model(0).double()
    moves = [1e-4 * torch.randn_like(parameter) for parameter in built.parameters()]
    gradients = []
    for _ in range(30):
        gradients.append(gradient(task, built, task.scenario.phases[1]))
        for parameter, move in zip(built.parameters(), moves, strict=True):
            parameter.data += move
    changes = torch.stack(gradients).diff(dim=0)
    assert (changes.diff(dim=0).norm(dim=1) < 0.1 * changes[1:].norm(dim=1)).all()
