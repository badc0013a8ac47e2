"""Which GPUs there are, and whether to use them. This process never loads torch or CUDA to find out."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from harness.errors import HarnessError, InputError
from harness.excerpts import last_lines

DEVICES = ("auto", "cpu", "cuda")

_DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg")  # the second is WSL's
_PROBE_SECONDS = 600
_TAG = "gpu:"
# Only torch knows whether its build, the driver and CUDA_VISIBLE_DEVICES leave it a GPU.
_PROBE = f"""
import sys
sys.path[:] = filter(None, sys.path)  # the current folder may hold a torch of its own
import torch
for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
    print("{_TAG}", torch.cuda.get_device_properties(index).uuid)
"""


class Gpu(NamedTuple):
    identity: str  # the same in every process, whatever each can see
    selector: str  # what picks it in CUDA_VISIBLE_DEVICES


def may_have_gpus() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") != "" and any(Path(file).exists() for file in _DRIVER_FILES)


def find_gpus(device: str) -> list[Gpu]:
    """The GPUs that a run on `device` could use. Starts no process on a machine without a driver."""
    if device not in DEVICES:
        raise InputError(f"unknown device {device!r}; choose from {', '.join(DEVICES)}")
    if device == "cpu" or not may_have_gpus():
        return []
    try:
        probe = subprocess.run(
            [sys.executable, "-c", _PROBE], capture_output=True, text=True, timeout=_PROBE_SECONDS, check=False
        )
    except subprocess.TimeoutExpired:
        raise HarnessError(f"listing the GPUs took more than {_PROBE_SECONDS} s; try --device cpu") from None
    if probe.returncode:
        raise HarnessError(f"torch cannot list the GPUs; try --device cpu\n{last_lines(probe.stderr.strip(), 1000)}")
    identities = [line.removeprefix(_TAG).strip() for line in probe.stdout.splitlines() if line.startswith(_TAG)]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    selectors = visible.split(",") if visible else map(str, range(len(identities)))
    return [Gpu(identity, selector.strip()) for identity, selector in zip(identities, selectors, strict=False)]


def choose_device(device: str, gpus: int) -> str:
    """One GPU runs no layout with two ranks, so `auto` prefers the CPU to it."""
    return device if device != "auto" else "cuda" if gpus > 1 else "cpu"
