"""Setups for a scenario. Copy this file beside it: `looks` writes there what each rank really trains."""

import gc
import json
from pathlib import Path

import torch
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook


def looks(phase, rank):
    products, linear = set(), torch.nn.functional.linear

    def watched_linear(*arguments):
        result = linear(*arguments)
        products.add(str(result.dtype))
        return result

    def write(optimizer, *_):
        weight = optimizer.param_groups[0]["params"][0]
        is_sharded = isinstance(weight, DTensor)
        seen = {
            "mesh": list(weight.device_mesh.shape) if is_sharded else None,
            "share": (weight.to_local() if is_sharded else weight).numel() / weight.numel(),
            "has_ddp": any(type(own) is DistributedDataParallel for own in gc.get_objects()),
            "weights": str(weight.dtype),
            "products": sorted(products),
        }
        Path(__file__).with_name(f"rank{rank}.json").write_text(json.dumps(seen))

    if rank is not None:
        torch.nn.functional.linear = watched_linear
        register_optimizer_step_pre_hook(write)


def leaves_accelerate_as_it_is(phase, rank):
    from harness.drivers import torch_settings

    torch_settings.allow_fsdp_on_cpu = lambda: None
