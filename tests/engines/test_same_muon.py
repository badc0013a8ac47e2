"""`type: muon` is the same arithmetic on every engine. Here the engines are held to each other, with no reference."""

import pytest
import torch
import torch.distributed as dist
from plain_training import Model, batch, config, initialize, on_ranks, train
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import harness
from harness.engines.torch.own_optimizers import Muon

OPTIONS = {"lr": 0.02, "momentum": 0.9, "weight_decay": 0.1}
MATRICES = ("first.weight", "last.weight")  # a tall one and a wide one
STEPS = 3


def only_matrices():
    model = Model()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name in MATRICES)
    return model


def on_torch(wrap, method):
    model = wrap(only_matrices())
    matrices = [own for own in model.parameters() if own.requires_grad]
    optimizer = Muon(matrices, False, lambda call: None, ns_method=method, **OPTIONS)
    for step in range(STEPS):
        model(**batch(step, dist.get_rank(), 2))["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
    return harness.snapshot(model, optimizer)


def on_each_engine(method):
    engine = initialize(config(2, {"type": "Muon", "params": OPTIONS | {"ns_method": method}}), only_matrices())
    train(engine, STEPS)
    wraps = DistributedDataParallel, lambda model: fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    return harness.snapshot(engine), *(on_torch(wrap, method) for wrap in wraps)


@pytest.mark.parametrize("method", ["gram", pytest.param("standard", marks=pytest.mark.nightly)])
def test_fsdp2_and_ddp_take_the_steps_that_deepspeed_takes(session, method):
    deepspeeds, *others = on_ranks(session, on_each_engine, method)
    for name in MATRICES:
        for state, start in (("fp32", Model().get_parameter(name).detach()), ("momentum_buffer", 0)):
            travelled = (deepspeeds[name, state] - start).norm()
            # Rounding in fp32 gives up to 2e-5. An iteration in bf16, as torch's own Muon has, would give 1e-2.
            assert all((own[name, state] - deepspeeds[name, state]).norm() < 1e-4 * travelled for own in others)


@pytest.mark.parametrize("shape", [(6, 6), (4, 9), (9, 4), (1, 5), (3, 4, 5), (5, 2, 2, 2)])
@pytest.mark.parametrize("method", ["gram", "standard"])
def test_each_shape_is_updated_as_by_deepspeeds_own_function(monkeypatch, shape, method):
    from deepspeed.runtime.zero.muon import original_muon

    monkeypatch.setattr(original_muon, "ns_compute_dtype", lambda *_: torch.float32)
    torch.manual_seed(0)
    weight, gradient, momentum = torch.zeros(shape), torch.randn(shape), torch.randn(shape)
    optimizer = Muon([weight], False, lambda call: None, lr=1.0, momentum=0.9, weight_decay=0.0, ns_method=method)
    weight.grad, optimizer.state[weight]["momentum_buffer"] = gradient.clone(), momentum.clone()
    optimizer.step()
    with torch.compiler.set_stance("force_eager"):
        update = original_muon.muon_update(gradient, momentum, beta=0.9, ns_method=method)
    assert torch.equal(optimizer.state[weight]["momentum_buffer"], momentum)
    assert (weight + update).norm() < 1e-4 * update.norm()
