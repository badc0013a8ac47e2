"""Imports and first calls are slow. The fork server makes them once, so that no worker has to."""

from __future__ import annotations

import contextlib
import importlib
import io

import torch

from harness import fixes
from harness.drivers import conversion, phase  # noqa: F401
from harness.engines.deepspeed.platform import import_deepspeed
from harness.fixes.registry import records
from harness.optimizers import piecewise  # noqa: F401
from harness.workers import checking, preflight  # noqa: F401

# What a worker would import when it first needs it. Other releases of torch and DeepSpeed lack some of these.
_LAZY_IMPORTS = (
    "encodings.cp437",
    "torch._dynamo",
    "torch._subclasses.schema_check_mode",
    "torch.distributed.device_mesh",
    "torch.distributed.tensor.parallel",
    "torch.profiler._cupti_monitor",
    "torch.utils.serialization",
    "deepspeed.checkpoint.ds_to_universal",
    "deepspeed.comm.mori",
    "deepspeed.module_inject.auto_ep_config",
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.moe.routing_replay",
    "deepspeed.runtime.determinism",
    "deepspeed.runtime.quantization.config",
    "deepspeed.runtime.superoffload.superoffload_stage3",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "deepspeed.utils.pin_memory",
)


def warm_up() -> None:
    """Starts no thread."""
    import_deepspeed()
    for module in _LAZY_IMPORTS:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    records()
    _rehearse()


def _rehearse() -> None:
    """Runs no backward pass: where torch sees an accelerator, that starts threads, which a fork would lose."""
    with contextlib.suppress(Exception):  # a worker meets the same error, and reports it
        file = io.BytesIO()
        torch.save({"tensor": torch.zeros(1)}, file)
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        fixes.status()
