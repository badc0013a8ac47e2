"""`harness.snapshot` of a script's own FSDP2 model, held to what torch's `full_tensor` gathers."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from plain_training import ADAMW, Model, batch, config, initialize, on_ranks, train
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import harness

MESHES = {"fsdp2": {"shard": 3}, "hsdp": {"replicate": 2, "shard": 2}, "fsdp2-with-tp": {"shard": 2, "tp": 2}}


def sharded(sizes):
    """No weight's rows divide evenly, and the last layer's one row leaves some ranks nothing."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(7, 10), nn.Tanh(), nn.Linear(10, 5), nn.LayerNorm(5), nn.Linear(5, 1))
    model[3].bias.requires_grad_(False).uniform_()
    mesh = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    if "tp" in sizes:
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        mesh = mesh["shard"]
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.NAdam([own for own in model.parameters() if own.requires_grad], foreach=False)
    for step in range(2):
        model(batch(step)["inputs"]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def gathered(model, optimizer):
    tensors = {}
    for name, weight in model.named_parameters():
        states = {"fp32" if weight.requires_grad else "frozen": weight.detach(), **optimizer.state.get(weight, {})}
        tensors |= {(name, key): own.full_tensor() if isinstance(own, DTensor) else own for key, own in states.items()}
    return tensors


def readings(sizes):
    model, optimizer = sharded(sizes)
    due, before = gathered(model, optimizer), harness.snapshot(model, optimizer)
    with torch.no_grad():
        model(batch(0)["inputs"])  # which leaves the root's parameters gathered
    evaluated = harness.snapshot(model, optimizer)
    if dist.get_rank() == dist.get_world_size() - 1:
        optimizer.state[optimizer.param_groups[0]["params"][0]]["exp_avg"].to_local().view(torch.int32)[-1, -1] += 1
    return due, before, evaluated, harness.snapshot(model, optimizer)


@pytest.mark.parametrize(
    "name", ["fsdp2-with-tp", *(pytest.param(name, marks=pytest.mark.nightly) for name in ("fsdp2", "hsdp"))]
)
def test_it_holds_every_whole_tensor_and_sees_one_ulp_on_one_rank(session, name):
    ranks = torch.Size(MESHES[name].values()).numel()
    due, before, evaluated, changed = on_ranks(session, readings, MESHES[name], ranks=ranks)
    found = {key: value for key, value in before.values.items() if not key[0].startswith("<") and key[1] != "group"}
    torch.testing.assert_close(found, due, rtol=0, atol=0)
    harness.assert_same_state(before, evaluated)
    with pytest.raises(harness.StateMismatch, match=r"0\.weight exp_avg: .*\[9, 6\]") as raised:
        harness.assert_same_state(before, changed)
    assert ("its copies disagree" in str(raised.value)) == (name == "hsdp")


def around_a_move(folder):
    engine = initialize(config(2, ADAMW))
    train(engine, 2)
    engine.save_checkpoint(folder / "saved")
    if dist.get_rank() == 0:
        harness.convert(folder / "saved", folder / "moved", to="dcp")
    dist.barrier()
    model = fully_shard(Model(seed=1), mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.AdamW(model.parameters())
    state = dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder / "moved")
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"])
    return harness.snapshot(engine), harness.snapshot(model, optimizer)


def test_snapshots_of_deepspeed_and_of_fsdp2_are_compared_in_all_that_both_have(session, tmp_path):
    deepspeeds, torchs = on_ranks(session, around_a_move, tmp_path)
    with pytest.warns(UserWarning, match="not compared: .*global_steps"):
        harness.assert_same_state(deepspeeds, torchs)
        harness.assert_same_state(torchs, deepspeeds)
        torchs["first.weight", "exp_avg_sq"].view(torch.int32)[0, 0] += 1
        del torchs.values["last.bias", "exp_avg"]
        with pytest.raises(harness.StateMismatch) as raised:
            harness.assert_same_state(deepspeeds, torchs)
    assert "first.weight exp_avg_sq: 1 of 84 elements differ" in str(raised.value)
    assert "last.bias exp_avg: missing" in str(raised.value)
