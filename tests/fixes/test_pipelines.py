"""The fixes on pipelines that no scenario describes. The corpus and scenarios/nightly have the others."""

import pytest
import torch
from no_harm_runs import WIDTH, squared_error, step
from plain_training import ADAMW, MUON, config, on_ranks, warnings_of_fixes, weights
from torch import nn

import harness.fixes


def pipeline(layers, settings):
    import deepspeed

    model = deepspeed.PipelineModule(layers, num_stages=2, loss_fn=squared_error, partition_method="uniform")
    return deepspeed.initialize(model=model, config=settings, model_parameters=list(model.parameters()))[0]


def steps_in_fp16():
    """Of each step: whether it was skipped, and whether this stage's weights moved. The last stage has no matrix."""
    harness.fixes.apply()
    torch.manual_seed(0)
    layers = [nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)]
    scaler = {"enabled": True, "initial_scale_power": 19, "hysteresis": 1}
    engine = pipeline(layers, config(1, MUON, clip=0.05, accumulate=2, fp16=scaler))
    steps = []
    for _ in range(8):
        before, skipped = weights(engine.module), engine.skipped_steps
        step(engine)
        steps.append((engine.skipped_steps > skipped, not torch.equal(before, weights(engine.module))))
    by_stage = [None, None]
    torch.distributed.all_gather_object(by_stage, steps)
    return by_stage


def test_a_stage_without_a_matrix_skips_and_takes_the_same_steps_as_muons(session):
    first, last = on_ranks(session, steps_in_fp16, seconds=60)
    assert first == last
    assert set(first) == {(True, False), (False, True)}


def tied_copies_in_fp16(fixes, last_use):
    from deepspeed.pipe import TiedLayerSpec

    harness.fixes.apply(fixes)
    torch.manual_seed(0)
    first = TiedLayerSpec("shared", nn.Linear, WIDTH, WIDTH, bias=False)
    forward = {"used": None, "unused": lambda layer, inputs: inputs}[last_use]
    last = TiedLayerSpec("shared", nn.Linear, WIDTH, WIDTH, bias=False, forward_fn=forward)
    sums = {"fp16": {"enabled": True, "loss_scale": 4}, "data_types": {"grad_accum_dtype": "fp32"}}
    engine = pipeline([first, nn.Tanh(), nn.Linear(WIDTH, WIDTH), last], config(1, ADAMW, accumulate=2, **sums))
    weight = engine.module.tied_modules["shared"].weight
    before = weight.detach().clone()
    for _ in range(2):
        step(engine)
    copies = [None, None]
    torch.distributed.all_gather_object(copies, weight.tolist())
    return {"moved": not torch.equal(before, weight), "equal": copies[0] == copies[1]}


@pytest.mark.nightly
@pytest.mark.parametrize("last_use", ["used", "unused"])
@pytest.mark.parametrize("fixes", [[], ["pipeline-tied"]])
def test_tied_copies_stay_equal_with_fp32_sums_only_under_the_fix(session, fixes, last_use):
    found = on_ranks(session, tied_copies_in_fp16, seconds=60, fixes=fixes, last_use=last_use)
    assert found == {"moved": True, "equal": bool(fixes)}


class OneExpert(nn.Module):
    def __init__(self):
        from deepspeed.moe.layer import MoE

        super().__init__()
        self.mixture = MoE(WIDTH, nn.Linear(WIDTH, WIDTH), num_experts=1, use_rts=False)

    def forward(self, inputs):
        return self.mixture(inputs)[0]


def warnings_with_experts():
    harness.fixes.apply()
    with warnings_of_fixes() as warned:
        layers = [nn.Linear(WIDTH, WIDTH), OneExpert(), OneExpert(), nn.Linear(WIDTH, WIDTH)]
        engine = pipeline(layers, config(0, ADAMW, clip=0.05, accumulate=2))
        for parameter in engine.module.parameters():
            parameter.grad = torch.ones_like(parameter)
        engine.clip_fp32_gradients()
    by_stage = [None, None]
    torch.distributed.all_gather_object(by_stage, warned)
    return by_stage


@pytest.mark.nightly
def test_every_stage_leaves_a_pipeline_with_experts_to_deepspeed(session):
    first, last = on_ranks(session, warnings_with_experts, seconds=60)
    assert first == last
    assert "pipeline-clip: it does not cover a pipeline with experts" in first[0]
