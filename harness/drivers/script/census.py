"""Finds the models, optimizers, schedulers and engines that a script has made, and lists their state."""

from __future__ import annotations

import gc
import itertools
import weakref
from collections import Counter
from typing import Any, NamedTuple

import torch

from harness.drivers.script import unhooked
from harness.engines.deepspeed import cpu_adam, internals, placement
from harness.engines.deepspeed.capture import Capture
from harness.engines.torch.capture import TorchCapture, unwrapped
from harness.engines.torch.fsdp_internals import degrees, named_shards
from harness.scenario.layout import Layout
from harness.state import names
from harness.state.names import SIDE_MODEL
from harness.state.pieces import Piece


class SeenLayout(NamedTuple):
    engine: str
    name: str


class Census:
    """It keeps nothing alive. Objects are listed in the order of their making, which is the same in every run."""

    def __init__(self) -> None:
        self._made: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._engines: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._found: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._has_searched = False

    def __contains__(self, made: Any) -> bool:
        return id(made) in self._made

    def add(self, made: Any) -> None:
        self._made.setdefault(id(made), made)
        if isinstance(made, torch.optim.Optimizer):
            self._has_searched = False

    def add_engine(self, engine: Any) -> None:
        self._engines.setdefault(id(engine), engine)

    def layout(self, ranks: int) -> SeenLayout:
        if engines := self._training_engines():
            return SeenLayout("DeepSpeed", str(placement.layout_of(engines[0])))
        if sharded := max(filter(None, map(degrees, self._roots())), default=None):
            tp = ranks // sharded.dp
            return SeenLayout("PyTorch", str(Layout(0, sharded.dp, tp, engine="fsdp2", replicas=sharded.replicas)))
        return SeenLayout("PyTorch", f"PyTorch DP{ranks}")

    def ddp_gradients(self) -> list[torch.Tensor]:
        models = self._alive(torch.nn.parallel.DistributedDataParallel)
        return [own.grad for model in models for own in model.parameters() if own.grad is not None]

    def round_as_after_a_load(self) -> list[str]:
        """The one thing that the hooks change. Returns the note on it, if there was anything to change."""
        changed = [engine for engine in self._training_engines() if cpu_adam.forget_powers(engine)]
        return [cpu_adam.NOTE] if changed else []

    def left_out(self) -> list[str]:
        idle = [engine for engine in self._engines.values() if engine not in self._training_engines()]
        notes = [f"{type(engine.module).__name__}: its DeepSpeed engine has no optimizer" for engine in idle]
        for capture in (Capture(engine) for engine in self._training_engines() if engine.pipeline_parallelism):
            capture.state()
            notes += capture.left_out
        for root in self._roots():
            if {_has_values(tensor) for tensor in _tensors(root)} == {True, False}:
                notes.append(f"{type(root).__name__}'s buffers and frozen weights: some of its tensors have no values")
        alike = [kind for kind, averages in self._averages().items() if len(averages) > 1]
        return notes + [f"{kind}: there are several, which cannot be told apart" for kind in alike]

    def state(self, rank: int) -> list[Piece]:
        self._search()
        engines = self._training_engines()
        pieces = [piece for number, engine in enumerate(engines, 1) for piece in _engine_state(engine, number)]
        taken = {parameter for engine in self._engines.values() for parameter in engine.module.parameters()}
        taken |= {master.tensor for engine in engines for master in internals.master_tensors(engine)}
        inside = [part for engine in engines for part in (engine.optimizer, *internals.state_holders(engine))]
        optimizers = [own for own in self._optimizers() if own not in inside and taken.isdisjoint(_parameters(own))]
        rest = TorchCapture(
            rank,
            self._models(optimizers, first_is_unnamed=not engines),
            optimizers,
            schedulers=[own for own in self._schedulers() if all(own is not one.lr_scheduler for one in engines)],
            scalers=[scaler for scaler in self._alive(torch.amp.GradScaler) if scaler.is_enabled()],
            wrappers=[own for own in self._found.values() if unhooked.is_wrapper(own)],
            averages={kind + SIDE_MODEL: own[0] for kind, own in self._averages().items() if len(own) == 1},
        ).state()
        used = {piece.key[0] for piece in pieces}
        return pieces + [_renamed(piece, "PyTorch") if piece.key[0] in used else piece for piece in rest]

    def _search(self) -> None:
        """Once the script has made its optimizers. It is too slow for every step."""
        if not self._has_searched:
            self._has_searched = True
            gc.collect()  # a model that the script has discarded is no part of its state
            self._found.update({id(own): own for own in unhooked.stateful_objects() if own not in self})

    def _schedulers(self) -> list[Any]:
        torchs = [own for own in self._alive(torch.optim.lr_scheduler.LRScheduler) if hasattr(own, "optimizer")]
        places = {key: place for place, key in enumerate(self._made)}
        others = [own for own in self._found.values() if unhooked.is_scheduler(own)]
        return torchs + sorted(others, key=lambda own: (places.get(id(own.optimizer), 0), type(own).__name__))

    def _averages(self) -> dict[str, list[Any]]:
        """What each keeps, by its class."""
        averages: dict[str, list[Any]] = {}
        for own in filter(unhooked.is_average, self._found.values()):
            if kept := unhooked.kept_by_an_average(own):
                averages.setdefault(type(own).__name__, []).append(kept)
        return averages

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

    def _roots(self) -> list[torch.nn.Module]:
        """Each module that is part of no other. Of one around an engine's model, the other parts."""
        modules = [module for module in self._alive(torch.nn.Module) if "_modules" in vars(module)]
        parts = {id(child) for module in modules for child in module.children()}
        in_engines = {id(part) for engine in self._engines.values() for part in placement.all_modules(engine)}
        outermost = [unwrapped(module) for module in modules if id(module) not in parts]
        return list({id(root): root for module in outermost for root in _outside(module, in_engines)}.values())

    def _models(self, optimizers: list[Any], first_is_unnamed: bool) -> dict[str, torch.nn.Module]:
        """By their prefixes. Those that are trained come first."""
        trained = [parameter for optimizer in optimizers for parameter in _parameters(optimizer)]
        places = {parameter: place for place, parameter in reversed(list(enumerate(trained)))}

        def first_trained(root: torch.nn.Module) -> int:
            return min((places.get(own, len(trained)) for own in named_shards(root).values()), default=len(trained))

        models: dict[str, torch.nn.Module] = {}
        counts: Counter[str] = Counter()
        for root in sorted(self._roots(), key=first_trained):
            tensors = _tensors(root)
            if not tensors or not all(map(_has_values, tensors)):
                continue
            kind = type(root).__name__
            counts[kind] += 1
            name = kind if counts[kind] == 1 else f"{kind} {counts[kind]}"
            models["" if first_is_unnamed and not models else name + SIDE_MODEL] = root
        return models


def _parameters(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _tensors(module: torch.nn.Module) -> list[torch.Tensor]:
    return list(itertools.chain(module.parameters(), module.buffers()))


def _has_values(tensor: torch.Tensor) -> bool:
    return not torch.nn.parameter.is_lazy(tensor) and not tensor.is_meta


def _outside(module: torch.nn.Module, in_engines: set[int]) -> list[torch.nn.Module]:
    if in_engines.isdisjoint(map(id, module.modules())):
        return [module]
    return [part for child in module.children() for part in _outside(child, in_engines)]


def _engine_state(engine: Any, number: int) -> list[Piece]:
    pieces = Capture(engine).state()
    if engine.zero_optimization_partition_weights():
        # Which weights are gathered at the moment depends on how long this process has been running.
        partitions = {parameter.ds_tensor.data_ptr() for parameter in engine.module.parameters()}
        weights = (names.WORKING, names.FROZEN)
        own = [piece for piece in pieces if piece.key[1] in weights and piece.value.data_ptr() in partitions]
        once = {piece.key: piece for piece in own}  # on one rank, a gathered weight is a view of its partition
        pieces = [piece for piece in pieces if piece.key[1] not in weights] + list(once.values())
    return pieces if number == 1 else [_renamed(piece, f"engine {number}") for piece in pieces]


def _renamed(piece: Piece, holder: str) -> Piece:
    name, state = piece.key
    return piece._replace(
        key=(holder + SIDE_MODEL + name if names.is_parameter(name) else f"{name[:-1]} of {holder}>", state)
    )
