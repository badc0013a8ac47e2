"""The forms that a model takes for AutoEP and for a pipeline compute what the model itself does."""

from pathlib import Path

import pytest
import torch

from harness.runner.extras import has_autoep
from harness.scenario.cases import case_of
from harness.scenario.parameters import assign_groups
from harness.scenario.problems import Problem
from harness.workload.tasks import Task, describe_parameters

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
SIZES |= {"vocab_size": 11, "intermediate_size": 8, "initializer_range": 0.5}
QWEN = SIZES | {"model_type": "qwen3_moe", "moe_intermediate_size": 8, "num_experts": 4, "num_experts_per_tok": 2}
MIXTRAL = SIZES | {"model_type": "mixtral", "num_local_experts": 4}

needs_autoep = pytest.mark.skipif(not has_autoep(), reason="AutoEP needs Transformers 5")


def task_of(model, optimizer=({"type": "sgd"},), **degrees):
    (case,) = case_of({"model": model, "optimizer": list(optimizer), "phases": {"zero": 0, "dp": 2, **degrees}})
    return Task(case.scenario, Path())


def loss_and_gradient_norm(task, model):
    loss = task.loss(model, task.micro_batches(1, task.scenario.phases[0])[0][0])
    return loss, torch.nn.utils.get_total_norm(torch.autograd.grad(loss, list(model.parameters())))


@needs_autoep
@pytest.mark.parametrize("config", [MIXTRAL, QWEN, QWEN | {"norm_topk_prob": True, "mlp_only_layers": [0]}])
def test_stacked_experts_are_transformers_own(config):
    model = {"type": "hf", "config": config}
    plain, spread = task_of(model), task_of(model, ep=2)
    original, stacked = plain.build_model(0), spread.build_model(0)
    assert stacked.get_parameter("model.layers.1.mlp.experts.w3").shape == (4, 8, 16)
    torch.testing.assert_close(loss_and_gradient_norm(spread, stacked), loss_and_gradient_norm(plain, original))
    spread.hf.put_back_blocks(stacked)
    torch.testing.assert_close(stacked.state_dict(), original.state_dict(), rtol=0, atol=0)


@needs_autoep
@pytest.mark.parametrize(
    ("change", "words"), [({"output_router_logits": True}, "auxiliary loss"), ({"hidden_act": "gelu"}, "use silu")]
)
def test_a_model_that_autoep_would_change_is_refused(change, words):
    with pytest.raises(Problem, match=words):
        task_of({"type": "hf", "config": MIXTRAL | change}, ep=2).build_model(0)


@pytest.mark.parametrize("model", [{"type": "mlp"}, {"type": "transformer"}, {"type": "transformer", "tied": True}])
def test_a_list_of_layers_is_the_built_in_model(model):
    whole, layered = task_of(model), task_of(model, pp=2)
    expected = loss_and_gradient_norm(whole, whole.build_model(0))
    torch.testing.assert_close(loss_and_gradient_norm(layered, layered.build_model(0)), expected)


def test_globs_keep_their_meaning_in_a_pipeline():
    groups = [{"params": ["lm_head.weight", "*1.*q_proj.bias"], "type": "sgd"}, {"type": "sgd"}]
    task = task_of({"type": "transformer", "tied": True}, groups, pp=2)
    first, _ = assign_groups(task.scenario, describe_parameters(task.build_model(0)))
    assert first == ["tied_modules.embed.weight", "2.attention.q_proj.bias"]
