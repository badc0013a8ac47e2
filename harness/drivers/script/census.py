"""Finds the models, optimizers, schedulers and engines that a script has made, and lists their state."""

from __future__ import annotations

import itertools
import weakref
from collections import Counter
from typing import Any, NamedTuple

import torch

from harness.drivers.script.journal import SIDE_MODEL
from harness.engines.deepspeed import internals
from harness.engines.deepspeed.capture import Capture
from harness.engines.torch.capture import TorchCapture
from harness.state import names
from harness.state.pieces import Piece


class Layout(NamedTuple):
    engine: str
    name: str


class Census:
    """It keeps nothing alive. Objects are listed in the order of their making, which is the same in every run."""

    def __init__(self) -> None:
        self._made: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._engines: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def add(self, made: Any) -> None:
        self._made.setdefault(id(made), made)

    def add_engine(self, engine: Any) -> None:
        self._engines.setdefault(id(engine), engine)

    def layout(self, ranks: int) -> Layout:
        if engines := self._training_engines():
            tp = engines[0].mp_world_size
            name = f"ZeRO-{int(engines[0].zero_optimization_stage())} DP{ranks // tp}"
            return Layout("DeepSpeed", name if tp == 1 else f"{name} TP{tp}")
        return Layout("PyTorch", f"PyTorch DP{ranks}")

    def left_out(self) -> list[str]:
        idle = [engine for engine in self._engines.values() if engine not in self._training_engines()]
        return [f"{type(engine.module).__name__}: its DeepSpeed engine has no optimizer" for engine in idle]

    def state(self, rank: int) -> list[Piece]:
        engines = self._training_engines()
        pieces = [piece for number, engine in enumerate(engines, 1) for piece in _engine_state(engine, number)]
        taken = {parameter for engine in self._engines.values() for parameter in engine.module.parameters()}
        taken |= {master.tensor for engine in engines for master in internals.master_tensors(engine)}
        inside = [part for engine in engines for part in (engine.optimizer, *internals.state_holders(engine))]
        optimizers = [own for own in self._optimizers() if own not in inside and taken.isdisjoint(_parameters(own))]
        schedulers = [
            scheduler
            for scheduler in self._alive(torch.optim.lr_scheduler.LRScheduler)
            if hasattr(scheduler, "optimizer") and not any(scheduler is engine.lr_scheduler for engine in engines)
        ]
        scalers = [scaler for scaler in self._alive(torch.amp.GradScaler) if scaler.is_enabled()]
        models = self._models(optimizers, taken, first_is_unnamed=not engines)
        rest = TorchCapture(rank, models, optimizers, schedulers, scalers).state()
        used = {piece.key[0] for piece in pieces}
        return pieces + [_renamed(piece, "PyTorch") if piece.key[0] in used else piece for piece in rest]

    def _alive(self, kind: type) -> list[Any]:
        return [made for made in list(self._made.values()) if isinstance(made, kind)]

    def _training_engines(self) -> list[Any]:
        return [engine for engine in self._engines.values() if engine.basic_optimizer is not None]

    def _optimizers(self) -> list[Any]:
        """Without one that has never stepped and that a later one has replaced."""
        made = [own for own in self._alive(torch.optim.Optimizer) if "param_groups" in vars(own)]
        return [
            own
            for position, own in enumerate(made)
            if own.state or not any(set(_parameters(own)) == set(_parameters(later)) for later in made[position + 1 :])
        ]

    def _models(self, optimizers: list[Any], taken: set[Any], first_is_unnamed: bool) -> dict[str, torch.nn.Module]:
        """Each module that is part of no other, by its prefix. Those that are trained come first."""
        modules = [module for module in self._alive(torch.nn.Module) if "_modules" in vars(module)]
        parts = {id(child) for module in modules for child in module.children()}
        roots = {id(root): root for root in (_unwrapped(module) for module in modules if id(module) not in parts)}
        trained = [parameter for optimizer in optimizers for parameter in _parameters(optimizer)]
        places = {parameter: place for place, parameter in reversed(list(enumerate(trained)))}

        def first_trained(root: torch.nn.Module) -> int:
            return min((places.get(own, len(trained)) for own in root.parameters()), default=len(trained))

        models: dict[str, torch.nn.Module] = {}
        counts: Counter[str] = Counter()
        for root in sorted(roots.values(), key=first_trained):
            tensors = list(itertools.chain(root.parameters(), root.buffers()))
            if not tensors or not taken.isdisjoint(tensors) or any(map(_has_no_values, tensors)):
                continue
            kind = type(root).__name__
            counts[kind] += 1
            name = kind if counts[kind] == 1 else f"{kind} {counts[kind]}"
            models["" if first_is_unnamed and not models else name + SIDE_MODEL] = root
        return models


def _parameters(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _has_no_values(tensor: torch.Tensor) -> bool:
    return torch.nn.parameter.is_lazy(tensor) or tensor.is_meta


def _unwrapped(module: Any) -> torch.nn.Module:
    """DDP and `torch.compile` put their own names before the model's, and a resumed run may do without them."""
    if isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return _unwrapped(module.module)
    return _unwrapped(module._orig_mod) if "_orig_mod" in module._modules else module


def _engine_state(engine: Any, number: int) -> list[Piece]:
    pieces = Capture(engine).state()
    if engine.zero_optimization_partition_weights():
        # Which weights are gathered at the moment depends on how long this process has been running.
        partitions = {parameter.ds_tensor.data_ptr() for parameter in engine.module.parameters()}
        weights = (names.WORKING, names.FROZEN)
        pieces = [piece for piece in pieces if piece.key[1] not in weights or piece.value.data_ptr() in partitions]
    return pieces if number == 1 else [_renamed(piece, f"engine {number}") for piece in pieces]


def _renamed(piece: Piece, holder: str) -> Piece:
    name, state = piece.key
    return piece._replace(
        key=(holder + SIDE_MODEL + name if names.is_parameter(name) else f"{name[:-1]} of {holder}>", state)
    )
