"""Runs as each process of the script starts. It imports no training package, and waits for the script to."""

from __future__ import annotations

import contextlib
import os
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import wrapt

from harness.drivers.script import journal


def watch(folder: Path) -> None:
    watchers = []

    def torch_imported(_: Any) -> None:
        with _reporting(folder):
            from harness.drivers.script import hooks

            watchers.append(hooks.watch_torch(folder))

    def deepspeed_imported(deepspeed: Any) -> None:
        with _reporting(folder):
            from harness.drivers.script import hooks

            hooks.watch_deepspeed(watchers[0], deepspeed)

    def accelerate_imported(accelerate: Any) -> None:
        with _reporting(folder):
            from harness.drivers.script import hooks

            hooks.watch_accelerate(watchers[0], accelerate)

    # All now: a hook for a package whose import has begun would be called at once, before the package is whole.
    wrapt.register_post_import_hook(torch_imported, "torch")
    wrapt.register_post_import_hook(deepspeed_imported, "deepspeed")
    wrapt.register_post_import_hook(accelerate_imported, "accelerate")


@contextlib.contextmanager
def _reporting(folder: Path) -> Iterator[None]:
    """A failure must neither pass for a fault of the script's own import, nor leave a run half watched."""
    try:
        yield
    except Exception as error:
        problem = journal.HookFailure(f"the hooks cannot be installed: {error!r}", traceback.format_exc())
        journal.append(folder, os.getpid(), problem)
