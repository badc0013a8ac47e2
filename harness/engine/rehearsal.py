"""First calls are slow. The fork server makes them once, so that no worker has to."""

from __future__ import annotations

import contextlib
import io
import sys

import torch

from harness import fixes


def rehearse() -> None:
    """Runs no backward pass: where torch sees an accelerator, that starts threads, which a fork would lose."""
    if sys.platform != "linux":  # on a Mac, seeding wakes Metal, which does not survive a fork either
        return
    with contextlib.suppress(Exception):  # a worker meets the same error, and reports it
        torch.manual_seed(0)
        file = io.BytesIO()
        torch.save({"tensor": torch.zeros(1)}, file)
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        fixes.status()
