"""`harness.snapshot` of a script's own pipeline or mixture of experts."""

import pytest
import torch
from plain_training import ADAMW, batch, config, initialize, on_ranks
from torch import nn

import harness

TIED = "tied_modules.shared"


def pipeline(stages, tied_attributes=("weight", "bias"), late_rate=0.02):
    """The last layer alone is in the first group, which is therefore empty on the first of two stages."""
    import deepspeed
    from deepspeed.pipe import PipelineModule, TiedLayerSpec

    torch.manual_seed(0)
    shared, last = nn.Linear(7, 7), nn.Linear(7, 5)
    tied = TiedLayerSpec("shared", nn.Linear, tied_weight_attr=list(tied_attributes))
    tied.build = lambda: shared
    model = PipelineModule([tied, nn.Tanh(), tied, last], stages, loss_fn=nn.MSELoss(), partition_method="uniform")
    late = list(last.parameters()) if model.stage_id == stages - 1 else []
    groups = [{"params": late, "lr": late_rate}, {"params": list(shared.parameters())}]
    settings = config(0, ADAMW) | {"train_micro_batch_size_per_gpu": 24}
    return deepspeed.initialize(
        model=model,
        config=settings,
        model_parameters=groups,
        lr_scheduler=lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
    )[0]


def new_pipeline(stages, **keywords):
    return harness.snapshot(pipeline(stages, **keywords))


def trained_pipeline(tied_attributes):
    engine = pipeline(2, tied_attributes)
    engine.train_batch(iter([tuple(batch(0).values())]))
    return harness.snapshot(engine)


def test_a_pipeline_has_the_same_state_at_any_number_of_stages(session):
    two = on_ranks(session, new_pipeline, 2)
    assert two[f"<group {two['3.weight', 'group']}>", "lr"] == 0.02
    assert two[f"<group {two[f'{TIED}.weight', 'group']}>", "lr"] == 0.01
    harness.assert_same_state(on_ranks(session, new_pipeline, 1, ranks=1), two)
    with pytest.raises(harness.StateMismatch, match=r"lr.*0\.02"):
        harness.assert_same_state(on_ranks(session, new_pipeline, 1, ranks=1, late_rate=0.03), two)


def test_a_tied_bias_that_is_not_named_drifts(session):
    healthy = on_ranks(session, trained_pipeline, ("weight", "bias"))
    harness.assert_same_state(healthy, healthy)
    drifting = on_ranks(session, trained_pipeline, ("weight",))
    assert {(found.param, found.kind) for found in drifting.conflicts} == {(f"{TIED}.bias", "copies")}
    with pytest.raises(harness.StateMismatch, match=f"{TIED}.bias"):
        harness.assert_same_state(drifting, drifting)


def new_experts(ep):
    """Each expert's weights and buffers hold its global index."""
    from deepspeed.moe.layer import MoE

    torch.manual_seed(0)
    layer = MoE(3, nn.BatchNorm1d(3), num_experts=4, ep_size=ep)
    for local, expert in enumerate(layer.deepspeed_moe.experts.deepspeed_experts):
        for tensor in expert.state_dict().values():
            tensor.fill_(torch.distributed.get_rank() % ep * layer.num_local_experts + local)
    return harness.snapshot(initialize(config(2, ADAMW), nn.Sequential(layer)))


def test_experts_have_their_global_names_at_any_degree(session):
    one, two = (on_ranks(session, new_experts, ep) for ep in (1, 2))
    expert = "0.deepspeed_moe.experts.deepspeed_experts.3"
    assert two[f"{expert}.weight", "fp32"].tolist() == two[f"{expert}.running_mean", "buffer"].tolist() == [3, 3, 3]
    harness.assert_same_state(one, two)
