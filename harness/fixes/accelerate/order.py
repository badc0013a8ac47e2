"""Carries the order of a prepared, shuffled loader through a save and a load.

Until a load, the wrappers only watch. A load restores a loader only if nothing has been trained on it yet, and so one
that rolls a running job back changes no order.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from harness.fixes import coverage
from harness.fixes.accelerate import notes
from harness.fixes.patching import Wrapper

FIX = "accelerate-data-order"
LOADERS = ("accelerate.data_loader:DataLoaderShard", "accelerate.data_loader:DataLoaderDispatcher")
_SEEDABLE = "accelerate.data_loader:SeedableRandomSampler"  # which goes by the epoch alone
_DRAWING = tuple(f"torch.utils.data.sampler:{kind}RandomSampler" for kind in ("", "Subset", "Weighted"))


@dataclass
class _Pass:
    """One iteration over the prepared loader, or over one that `skip_first_batches` made of it."""

    loader: weakref.ref[Any]
    epoch: int
    generator: Any  # the states at its start: of the sampler's own generator, and of torch's
    torchs: Any
    advances: bool  # whether the prepared loader's epoch goes up at its end
    is_at_last_batch: bool = False


@dataclass
class _Restored:
    loader: weakref.ref[Any]
    note: dict[str, Any]
    stock_generator: Any  # its state before the load


@dataclass
class _Order:
    has_trained: bool = False
    unfinished: _Pass | None = None
    restored: _Restored | None = None


_orders: weakref.WeakKeyDictionary[Any, _Order] = weakref.WeakKeyDictionary()  # by sampler


def backward(upstream: Wrapper, accelerator: Any, *arguments: Any, **keywords: Any) -> Any:
    for loader in accelerator._dataloaders:
        if order := _order_of(loader):
            order.has_trained = True
    return upstream(accelerator, *arguments, **keywords)


def iterate(upstream: Wrapper, loader: Any) -> Iterator[Any]:
    order = _order_of(loader)
    return _watched(upstream(loader), loader, order) if order else upstream(loader)


def note_of(given: dict[str, Any]) -> list[dict[str, Any] | None] | None:
    own = [_note(loader) for loader in given["dataloaders"]]
    return own if any(own) else None


def load(upstream: Wrapper, *arguments: Any, **keywords: Any) -> Any:
    result = upstream(*arguments, **keywords)
    given = notes.named(upstream, arguments, keywords)
    saved = notes.read_note(FIX, given["input_dir"]) or []
    for index, loader in enumerate(given["dataloaders"]):
        order, note = _order_of(loader), saved[index] if index < len(saved) else None
        if order is None:
            _warn_if_it_goes_by_the_epoch(loader)
        elif note and not order.has_trained and loader.iteration == 0 and note["identity"] == _identity(loader):
            order.unfinished, order.restored = None, _Restored(weakref.ref(loader), note, _generator_state(loader))
            loader.set_epoch(note["epoch"])
            _set_generator(loader, note["generator"])
    return result


def _watched(batches: Iterator[Any], loader: Any, order: _Order) -> Iterator[Any]:
    import torch

    restored = None if order.has_trained else order.restored
    prepared = restored.loader() if restored else None
    own = _Pass(weakref.ref(loader), loader.iteration, _generator_state(loader), torch.get_rng_state(), False)
    if restored and prepared is not None and loader is not prepared:
        # It skips batches, and stands in for the prepared one. Accelerate 1.9 does not hand the epoch on.
        loader.iteration = own.epoch = loader.iteration or prepared.iteration
        own.advances = restored.note["advances"]
        if restored.note["torchs"] is not None:
            own.torchs = restored.note["torchs"]
            batches = _begun_from(own.torchs, batches)
    order.unfinished, has_ended = own, False
    try:
        for batch in batches:
            own.is_at_last_batch = loader.end_of_dataloader
            yield batch
        has_ended = True
    finally:
        if order.unfinished is own:
            _end(own, order, has_ended, restored)


def _begun_from(state: Any, batches: Iterator[Any]) -> Iterator[Any]:
    """Starting an epoch draws from torch's generator: the workers' seed, and in one process the order too."""
    import torch

    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(state)
        first = list(itertools.islice(batches, 1))
    yield from first
    yield from batches


def _end(own: _Pass, order: _Order, has_ended: bool, restored: _Restored | None) -> None:
    if has_ended:
        order.unfinished = None
    if restored is None or (prepared := restored.loader()) is None:
        return
    if order.has_trained:
        if has_ended and own.advances and prepared.iteration == own.epoch:
            prepared.set_epoch(own.epoch + 1)
    elif has_ended and own.loader() is prepared:
        order.restored = None
        _go_back_to_stock(prepared, restored)
    else:  # the script looked at a batch, or skipped all of an epoch that had ended
        order.unfinished = None
        _set_generator(prepared, own.generator)


def _go_back_to_stock(loader: Any, restored: _Restored) -> None:
    """A whole pass without training: the script replays the past itself, which is right from stock's state alone."""
    import torch

    if loader.iteration == restored.note["epoch"] + 1:
        loader.set_epoch(1)
    if (generator := _generator_of(loader)) is not None:
        generator.set_state(restored.stock_generator)
        if loader.generator is generator:  # from which the workers' seed is drawn first
            torch.empty((), dtype=torch.int64).random_(generator=generator)
        for _ in _sampler_of(loader):
            pass


def _note(loader: Any) -> dict[str, Any] | None:
    """An epoch that is under way is noted by its start, from which a script skips to where it was."""
    if (order := _order_of(loader)) is None:
        return None
    own = order.unfinished
    if own is None and order.restored and not order.has_trained:
        return order.restored.note
    note = {"identity": _identity(loader), "epoch": loader.iteration, "generator": _generator_state(loader)}
    if own is None:
        return note | {"torchs": None, "advances": loader.iteration > 0}
    advances = own.advances or own.loader() is loader
    if own.is_at_last_batch:
        return note | {"epoch": own.epoch + 1 if advances else loader.iteration, "torchs": None, "advances": advances}
    return note | {"epoch": own.epoch, "generator": own.generator, "torchs": own.torchs, "advances": advances}


def _identity(loader: Any) -> list[int | None]:
    """A script that resumes with another seed or other data wants another order."""
    sampler, generator = _sampler_of(loader), _generator_of(loader)
    seed = getattr(sampler, "initial_seed", None) if generator is None else generator.initial_seed()
    return [len(sampler), seed]


def _order_of(loader: Any) -> _Order | None:
    """None for a loader that the fix does not know, or that is not shuffled."""
    if coverage.unknown_class(loader, *LOADERS) or loader.use_stateful_dataloader:
        return None
    sampler = _sampler_of(loader)
    return None if coverage.unknown_class(sampler, _SEEDABLE, *_DRAWING) else _orders.setdefault(sampler, _Order())


def _warn_if_it_goes_by_the_epoch(loader: Any) -> None:
    outcome = "its epoch starts from 0 unless the script calls the loader's set_epoch"
    if unknown := coverage.unknown_class(loader, *LOADERS):
        coverage.covers(FIX, unknown, outcome)
    elif loader.use_stateful_dataloader:
        coverage.covers(FIX, "use_stateful_dataloader", outcome)
    elif parts := [part for part in (_sampler_of(loader), loader.dataset) if hasattr(part, "set_epoch")]:
        coverage.covers(FIX, coverage.unknown_class(parts[0]), outcome)


def _sampler_of(loader: Any) -> Any:
    """The innermost, which a loader that skips batches shares with the one that it was made of."""
    import torch

    batches = loader.sampler if isinstance(loader.sampler, torch.utils.data.BatchSampler) else loader.batch_sampler
    while hasattr(batches, "batch_sampler"):
        batches = batches.batch_sampler
    return getattr(batches, "sampler", batches)


def _generator_of(loader: Any) -> Any:
    sampler = _sampler_of(loader)
    return None if coverage.unknown_class(sampler, *_DRAWING) else sampler.generator


def _generator_state(loader: Any) -> Any:
    generator = _generator_of(loader)
    return None if generator is None else generator.get_state()


def _set_generator(loader: Any, state: Any) -> None:
    if state is not None:
        _generator_of(loader).set_state(state)
