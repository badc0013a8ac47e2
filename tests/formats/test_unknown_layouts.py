"""Real checkpoints of layouts that are not understood are refused by name, and the fixes leave their loads alone."""

import pytest
import torch
from parallel_runs import WIDTH, squared_error
from plain_training import ADAMW, config, on_ranks, warnings_of_fixes
from saved_runs import refusal
from torch import nn

import harness.fixes
from harness.runner.extras import has_autoep

pytestmark = pytest.mark.nightly
needs_autoep = pytest.mark.skipif(not has_autoep(), reason="AutoEP needs Transformers 5")


def mixture(ep):
    from deepspeed.moe.layer import MoE

    class Mixture(MoE):
        def forward(self, inputs):
            return super().forward(inputs)[0]

    return Mixture(WIDTH, nn.Linear(WIDTH, WIDTH), num_experts=2, ep_size=ep, use_rts=False)


def pipeline(layers, **keywords):
    from deepspeed.pipe import PipelineModule

    return PipelineModule(layers, loss_fn=squared_error, partition_method="uniform", **keywords)


def pipeline_with_tp():
    from deepspeed.runtime.pipe.topology import PipeModelDataParallelTopology

    return pipeline([nn.Linear(WIDTH, WIDTH)], topology=PipeModelDataParallelTopology(num_pp=1, num_mp=2, num_dp=1)), {}


def two_stages_with_experts():
    return pipeline([nn.Linear(WIDTH, WIDTH), mixture(1), nn.Linear(WIDTH, WIDTH), mixture(1)], num_stages=2), {}


def two_degrees():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), mixture(1), mixture(2)), {}


def autoep_with_tp():
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 12}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4}
    sections = {
        "expert_parallel": {"enabled": True, "autoep_size": 2, "preset_model": "mixtral"},
        "tensor_parallel": {"autotp_size": 2},
    }
    return AutoModelForCausalLM.from_config(AutoConfig.for_model("mixtral", **sizes)), sections


def step(engine):
    inputs, tokens = torch.ones(12, WIDTH), torch.arange(12).view(2, 6)
    if engine.pipeline_parallelism:
        engine.train_batch(iter([(inputs, inputs)]))
        return
    is_a_language_model = hasattr(engine.module, "config")
    engine.backward(engine(tokens, labels=tokens).loss if is_a_language_model else engine(inputs).square().mean())
    engine.step()


def save_and_load(folder, build, zero, fixes):
    import deepspeed

    harness.fixes.apply(fixes)
    model, sections = build()
    settings = config(zero, ADAMW, **sections)
    engine = deepspeed.initialize(model=model, config=settings)[0]
    step(engine)
    engine.save_checkpoint(str(folder), tag="step")
    step(engine)
    with warnings_of_fixes() as warned:
        engine.load_checkpoint(str(folder))
    return engine.global_steps, warned


@pytest.mark.parametrize(("zero", "fixes"), [(0, "all"), (1, "none")])
@pytest.mark.parametrize(
    ("build", "layout"),
    [
        (pipeline_with_tp, "a pipeline together with TP"),
        (two_stages_with_experts, "experts together with TP or a pipeline"),
        pytest.param(autoep_with_tp, "experts together with TP", marks=needs_autoep),
        (two_degrees, "experts of several EP degrees"),
    ],
)
def test_it_is_refused_by_name(session, tmp_path, build, layout, zero, fixes):
    assert on_ranks(session, save_and_load, tmp_path, build, zero, fixes, seconds=60) == (1, [])
    assert layout in refusal(tmp_path / "step")
