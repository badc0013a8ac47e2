"""What the loader knows without torch is what torch, DeepSpeed and the models really have."""

import importlib
import inspect
from pathlib import Path

import pytest
import torch

from harness.engines.deepspeed import own_optimizers
from harness.optimizers import family_of
from harness.optimizers.families.muon import MUON
from harness.scenario import vocabulary
from harness.scenario.cases import case_of
from harness.scenario.parameters import declared_parameters
from harness.workload.tasks import Task, describe_parameters


def parameters_of(cls, *left_out):
    """Each name, and whether it is required."""
    found = list(inspect.signature(cls).parameters.values())[1:]
    return {one.name: one.default is one.empty for one in found if one.name not in left_out}


def test_every_torch_optimizer_is_known():
    classes = [cls for cls in vars(torch.optim).values() if isinstance(cls, type)]
    real = {cls.__name__.lower() for cls in classes if issubclass(cls, torch.optim.Optimizer)} - {"optimizer"}
    assert real | {name.lower() for name in own_optimizers.TYPES} == {
        name.lower() for name in (*vocabulary.OPTIMIZERS, *vocabulary.UNUSABLE_OPTIMIZERS)
    }


@pytest.mark.parametrize("name", [name for name in vocabulary.OPTIMIZERS if name not in (MUON, *own_optimizers.TYPES)])
def test_optimizer_options(name):
    assert set(vocabulary.OPTIMIZERS[name]) == set(parameters_of(getattr(torch.optim, name)))


@pytest.mark.parametrize("name", own_optimizers.TYPES)
def test_lion_and_lamb_have_deepspeeds_defaults(name):
    real = getattr(importlib.import_module(f"deepspeed.ops.{name.lower()}"), f"Fused{name}")
    defaults = family_of(name).optimizer_class(name)([torch.zeros(1)]).defaults
    assert defaults == {option: inspect.signature(real).parameters[option].default for option in defaults}
    assert set(vocabulary.OPTIMIZERS[name]) <= set(defaults)


def test_muon_options():
    from deepspeed.runtime.engine import DeepSpeedEngine

    assert set(vocabulary.OPTIMIZERS[MUON]) == set(DeepSpeedEngine._MUON_HALF_KEYS)


@pytest.mark.parametrize("name", vocabulary.SCHEDULERS)
def test_scheduler_parameters(name):
    from deepspeed.runtime import lr_schedules

    assert set(vocabulary.DEEPSPEED_SCHEDULERS) == set(lr_schedules.VALID_LR_SCHEDULES)
    home = lr_schedules if name in vocabulary.DEEPSPEED_SCHEDULERS else torch.optim.lr_scheduler
    assert vocabulary.SCHEDULERS[name] == parameters_of(
        getattr(home, name), "last_batch_iteration", "last_epoch", "scale_fn"
    )


@pytest.mark.parametrize(
    "model",
    [
        {"type": "mlp"},
        {"type": "mlp", "sizes": [3, 1]},
        {"type": "transformer"},
        {"type": "moe", "experts": 3, "layers": 2, "hidden": 4},
        {"type": "transformer", "hidden": 12, "heads": 6, "kv_heads": 2, "layers": 3, "tied": True},
        {"type": "tensors", "shapes": [[2, 3], [], [0], [2, 1, 2]], "tied": True, "buffers": True},
    ],
    ids=str,
)
def test_declared_parameters_are_the_models(model):
    (case,) = case_of({"model": model, "optimizer": {"type": "sgd"}, "phases": {"zero": 0, "dp": 1}})
    built = Task(case.scenario, Path()).build_model(0)
    assert declared_parameters(case.scenario.model) == describe_parameters(built)
