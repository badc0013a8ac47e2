"""DeepSpeed's compiled ops: built once, outside any phase's deadline, and then only imported.

torch guards a build with a file that a killed build leaves behind, and then waits on it for ever. So ranks never
build, and the one process that does holds a lock that dies with it.
"""

from __future__ import annotations

import hashlib
import importlib.util
import os
import platform
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import Any

import filelock
import torch

from harness.engines.deepspeed import own_optimizers
from harness.engines.deepspeed.platform import import_deepspeed
from harness.scenario.native_adam import has_native_adam
from harness.scenario.raw_config import phase_config
from harness.scenario.schema import Scenario
from harness.scenario.settings import offloads_optimizer, setting
from harness.stages import stage
from harness.user_cache import cache_folder


def uses_native_kernels(scenario: Scenario) -> bool:
    on_cuda = import_deepspeed().get_accelerator().device_name() == "cuda"
    return scenario.kernels == "native" or (scenario.kernels == "auto" and on_cuda)


def needed_ops(scenario: Scenario) -> list[str]:
    needed = set()
    for index, phase in enumerate(scenario.phases):
        if not phase.is_deepspeeds:
            continue
        config = phase_config(scenario, index)
        torch_adam = setting(config, "optimizer.params.torch_adam", not uses_native_kernels(scenario))
        if has_native_adam(scenario) and not torch_adam:
            needed.add("CPUAdamBuilder" if offloads_optimizer(config) else "FusedAdamBuilder")
        needed |= own_optimizers.needed_ops(scenario, index, uses_native_kernels(scenario))
    return sorted(needed)


def missing_ops(scenario: Scenario) -> list[str]:
    return [name for name in needed_ops(scenario) if not (_is_installed(name) or _library(name).exists())]


def build(name: str) -> None:
    library = _library(name)
    library.parent.mkdir(parents=True, exist_ok=True)
    with stage(f"compiling {library.stem}", "harness"), filelock.FileLock(library.with_suffix(".lock")):
        if not library.exists():
            scratch = library.with_suffix(".build")
            shutil.rmtree(scratch, ignore_errors=True)
            os.environ["TORCH_EXTENSIONS_DIR"] = str(scratch)
            Path(_builder(name).load(verbose=True).__file__).rename(library)
            shutil.rmtree(scratch)


def import_built(scenario: Scenario) -> None:
    """Puts each op where its builder looks before it thinks of compiling."""
    for name in needed_ops(scenario):
        if not _is_installed(name):
            builder = _builder(name)
            spec: Any = importlib.util.spec_from_file_location(builder.name, _library(name))
            module = builder._loaded_ops[builder.name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)


def _builder(name: str) -> Any:
    return import_deepspeed().get_accelerator().create_op_builder(name)


def _is_installed(name: str) -> bool:
    from deepspeed.git_version_info import installed_ops

    return bool(installed_ops.get(_builder(name).name))


def _library(name: str) -> Path:
    """Ops are built for the processor at hand, and a home folder may serve several."""
    deepspeed = import_deepspeed()
    device = deepspeed.get_accelerator().device_name()
    processor = torch.cuda.get_device_capability() if device == "cuda" else "", _instruction_sets()
    build_for = (
        deepspeed.__version__,
        torch.__version__,
        sys.version,
        sysconfig.get_platform(),
        platform.libc_ver(),
        processor,
    )
    digest = hashlib.sha256(repr((device, build_for)).encode()).hexdigest()[:16]
    return cache_folder() / "ops" / digest / f"{_builder(name).name}.so"


def _instruction_sets() -> str:
    """DeepSpeed compiles with -march=native."""
    try:
        lines = Path("/proc/cpuinfo").read_text(errors="replace").splitlines()
    except OSError:
        lines = []
    return next((line for line in lines if line.startswith(("flags", "Features"))), platform.processor())
