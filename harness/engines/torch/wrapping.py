"""Spreads a model over the ranks, and reads back how it is spread."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from harness.engines.torch import tensor_parallel
from harness.engines.torch.fsdp_internals import degrees
from harness.engines.torch.own_optimizers import whole
from harness.scenario.layout import Layout
from harness.scenario.models import Tensors
from harness.workload.tasks import Task


def wrap(task: Task, model: nn.Module, layout: Layout, device: torch.device) -> nn.Module:
    """Returns the module to call. FSDP2 replaces the parameters, so the optimizer comes after this."""
    if layout.engine == "ddp":
        # This also keeps its buckets as they are. Rebuilt after the first step, they would sum in another order.
        return DistributedDataParallel(
            model, device_ids=[device] if device.type == "cuda" else None, find_unused_parameters=True
        )
    sizes = {"replicate": layout.replicas, "shard": layout.dp // layout.replicas, "tp": layout.tp}
    sizes = {name: size for name, size in sizes.items() if size > 1 or name == "shard"}
    mesh = init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    if layout.tp > 1:
        tensor_parallel.split(model, mesh["tp"])
        mesh = mesh[tuple(name for name in sizes if name != "tp")]
    policy = MixedPrecisionPolicy()
    if task.dtype != torch.float32:
        policy = MixedPrecisionPolicy(param_dtype=task.dtype, reduce_dtype=torch.float32)
    for module in (*_blocks(task, model), model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    return model


def _blocks(task: Task, model: nn.Module) -> list[nn.Module]:
    """The modules that are gathered one by one, the innermost first. Tied weights must stay together, in the root."""
    if isinstance(task.spec, Tensors):  # FSDP2 cannot accumulate in fp32 beside a block that is never called
        return []
    if task.is_built_in:
        blocks = [block for own in model.modules() if isinstance(own, nn.ModuleList) for block in own]
    else:
        classes = getattr(model, "_no_split_modules", None) or ()
        blocks = [own for own in model.modules() if type(own).__name__ in classes and own is not model]
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    return [block for block in reversed(blocks) if all(uses[parameter] == 1 for parameter in block.parameters())]


def layout_of(module: nn.Module) -> Layout:
    """What really runs."""
    if isinstance(module, DistributedDataParallel):
        return Layout(0, module.process_group.size(), engine="ddp")
    if sharded := degrees(module):
        ranks = max(own.device_mesh.size() for own in module.parameters() if isinstance(own, DTensor))
        return Layout(0, sharded.dp, ranks // sharded.dp, engine="fsdp2", replicas=sharded.replicas)
    return Layout(0, 1, engine="ddp")  # as a front end runs one process


@contextlib.contextmanager
def reducing(module: Any, is_due: bool) -> Iterator[None]:
    """Around one micro-batch's passes. The ranks exchange their gradients only after the last."""
    if isinstance(module, FSDPModule):
        module.set_requires_gradient_sync(is_due)
        yield
    else:
        with contextlib.nullcontext() if is_due else module.no_sync():
            yield


def clip_gradients(model: nn.Module, clip: float) -> torch.Tensor:
    """Returns their norm before it. torch's one call cannot mix layers that TP has split with those that it has not."""
    by_mesh: dict[Any, list[Any]] = {}
    for parameter in model.parameters():
        if parameter.grad is not None:
            by_mesh.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    if len(by_mesh) <= 1:
        return nn.utils.clip_grad_norm_(model.parameters(), clip)
    norms = [whole(nn.utils.get_total_norm([parameter.grad for parameter in own])) for own in by_mesh.values()]
    norm = torch.linalg.vector_norm(torch.stack(norms))
    for own in by_mesh.values():
        nn.utils.clip_grads_with_norm_(own, clip, norm)
    return norm
