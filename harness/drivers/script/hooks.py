"""Tells the watcher what the script does, by wrapping its packages. Each wrapper passes its call on as it is."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from harness.drivers.script.watcher import Watcher


def watch_torch(folder: Path) -> Watcher:
    watcher = Watcher(folder)
    schedulers = torch.optim.lr_scheduler
    # Some of torch's schedulers do not call their base class's `__init__`.
    kinds = [torch.nn.Module, torch.optim.Optimizer, torch.amp.GradScaler, schedulers.LRScheduler]
    for kind in (*kinds, schedulers.SequentialLR, schedulers.ChainedScheduler, schedulers.ReduceLROnPlateau):
        _after(kind, "__init__", watcher.census.add)
    _after(torch.nn.Module, "__setstate__", watcher.census.add)  # as `deepcopy` makes an EMA's model
    _watch_unpickled_optimizers(watcher)
    _after(torch.optim.Optimizer, "__init__", lambda _: watcher.offer_stacks())
    _after(torch, "set_rng_state", lambda _: watcher.generator_was_set())
    _after(torch.amp.GradScaler, "update", lambda scaler: _scaler_was_updated(watcher, scaler))
    _watch_forward(watcher)
    _watch_backward(watcher)
    _watch_optimizers(watcher)
    _watch_reads(watcher)
    return watcher


def _after(holder: Any, name: str, tell: Callable[[Any], None]) -> None:
    """Calls `tell` with the first argument, once the function has returned."""
    upstream = getattr(holder, name)

    @functools.wraps(upstream)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        result = upstream(*arguments, **keywords)
        if not torch.compiler.is_compiling():
            tell(arguments[0] if arguments else None)
        return result

    setattr(holder, name, wrapped)


def _watch_unpickled_optimizers(watcher: Watcher) -> None:
    upstream = torch.optim.Optimizer.__setstate__

    @functools.wraps(upstream)
    def set_state(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
        is_new = not vars(optimizer)  # `load_state_dict` calls this too
        upstream(optimizer, state)
        if is_new:
            watcher.census.add(optimizer)
            watcher.offer_stacks()

    torch.optim.Optimizer.__setstate__ = set_state  # type: ignore[method-assign, assignment]


def _scaler_was_updated(watcher: Watcher, scaler: torch.amp.GradScaler) -> None:
    if scaler.is_enabled():
        watcher.forget_early_passes()  # any that are left are those of a step that it skipped


def _watch_forward(watcher: Watcher) -> None:
    upstream = torch.nn.Module.__call__
    is_inside = False

    @functools.wraps(upstream)
    def call(module: torch.nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
        nonlocal is_inside
        if torch.compiler.is_compiling() or is_inside or threading.current_thread() is not threading.main_thread():
            return upstream(module, *arguments, **keywords)
        forward = watcher.forward_begins(module, [arguments, keywords]) if torch.is_grad_enabled() else None
        # Only the outermost call is of interest. The layers, and `torch.compile`, get torch's own code.
        is_inside, is_on_top = True, torch.nn.Module.__call__ is call
        if is_on_top:
            torch.nn.Module.__call__ = upstream  # type: ignore[method-assign]
        try:
            result = upstream(module, *arguments, **keywords)
        finally:
            is_inside = False
            if is_on_top:
                torch.nn.Module.__call__ = call  # type: ignore[method-assign]
        if forward is not None:
            watcher.forward_ends(forward, result)
        return result

    torch.nn.Module.__call__ = call  # type: ignore[method-assign]


def _watch_backward(watcher: Watcher) -> None:
    upstream = torch.autograd.backward

    @functools.wraps(upstream)
    def backward(tensors: Any, *arguments: Any, **keywords: Any) -> None:
        if torch.compiler.is_compiling() or watcher.is_in_backward:
            return upstream(tensors, *arguments, **keywords)
        watcher.backward_begins(tensors)
        watcher.is_in_backward = True
        try:
            upstream(tensors, *arguments, **keywords)
        finally:
            watcher.is_in_backward = False
        return watcher.backward_ends()

    torch.autograd.backward = backward


def _watch_optimizers(watcher: Watcher) -> None:
    """A wrapper that skips `Optimizer.__init__` gets step hooks only from a load, so it counts in neither run."""

    # The public `torch.compiler.disable` would import the compiler into every process, the launcher's too.
    @torch._disable_dynamo
    def before(optimizer: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if optimizer in watcher.census:
            has_closure = any(map(callable, (*arguments[1:], *keywords.values())))
            watcher.update_begins(optimizer, has_closure)

    @torch._disable_dynamo
    def after(optimizer: Any, *_: Any) -> None:
        if optimizer in watcher.census:
            watcher.update_ends()

    register_optimizer_step_pre_hook(before)
    register_optimizer_step_post_hook(after)


def _watch_reads(watcher: Watcher) -> None:
    saved = {str(Path(watcher.plan.out, name)) for name in watcher.plan.saved_files}

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(arguments[0], str | os.PathLike):
            is_for_reading = not arguments[2] & (os.O_WRONLY | os.O_RDWR)
            if is_for_reading and os.path.realpath(arguments[0]) in saved:
                watcher.save_was_read()

    if saved:
        sys.addaudithook(audit)


def watch_accelerate(watcher: Watcher, accelerate: Any) -> None:
    def state_was_loaded(_: Any) -> None:
        watcher.has_called_load_state = True

    watcher.apply_fixes("accelerate")
    _after(accelerate.Accelerator, "load_state", state_was_loaded)


def watch_deepspeed(watcher: Watcher, deepspeed: Any) -> None:
    watcher.apply_fixes("deepspeed")
    engine_class = deepspeed.DeepSpeedEngine
    upstream_init, upstream_step = engine_class.__init__, engine_class._take_model_step

    @functools.wraps(upstream_init)
    def init(engine: Any, *arguments: Any, **keywords: Any) -> None:
        with watcher.counting_no_updates():  # some of its wrappers step a new optimizer, to make it allocate its state
            upstream_init(engine, *arguments, **keywords)
        watcher.census.add_engine(engine)

    @functools.wraps(upstream_step)
    def take_model_step(engine: Any, *arguments: Any, **keywords: Any) -> Any:
        watcher.update_begins(engine.optimizer, False)
        result = upstream_step(engine, *arguments, **keywords)
        watcher.update_ends()
        return result

    engine_class.__init__, engine_class._take_model_step = init, take_model_step
