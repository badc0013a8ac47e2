"""Carries the order of a prepared, shuffled loader through a save and a load.

Until a load, the wrappers only watch. A load sets the epoch, which the script's own `set_epoch` then overrides. The
sampler's generator is set as the first pass begins, and only if the script has not touched it since the load.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from harness.fixes import coverage
from harness.fixes.accelerate import loaders, notes
from harness.fixes.patching import Wrapper

FIX = "accelerate-data-order"


@dataclass
class _Pass:
    """One iteration over the prepared loader, or over one that `skip_first_batches` made of it."""

    loader: weakref.ref[Any]
    epoch: int
    generator: Any  # the states at its start: of the sampler's own generator, and of torch's
    torchs: Any
    advances: bool = False  # whether it stands in for the prepared loader, whose epoch must go up at its end
    batches: int = 0
    is_at_last_batch: bool = False
    was_left: bool = False  # as by `break`
    has_trained: bool = False

    def note_a_step(self, *_: Any) -> None:
        self.has_trained = True


@dataclass
class _Loaded:
    """A note that no pass has used yet."""

    loader: weakref.ref[Any]
    note: dict[str, Any]
    stock_generator: Any  # its state at the load


@dataclass
class _Order:
    is_in_use: bool = False  # beyond a look at one batch
    unfinished: _Pass | None = None
    loaded: _Loaded | None = None


_orders: weakref.WeakKeyDictionary[Any, _Order] = weakref.WeakKeyDictionary()  # by sampler


def iterate(upstream: Wrapper, loader: Any) -> Iterator[Any]:
    order = _order_of(loader)
    return _watched(upstream(loader), loader, order) if order else upstream(loader)


def note_of(given: dict[str, Any]) -> list[dict[str, Any] | None] | None:
    own = [_note(loader) for loader in given["dataloaders"]]
    return own if any(own) else None


def load(upstream: Wrapper, *arguments: Any, **keywords: Any) -> Any:
    """A loader that is in use is left alone, so that rolling a running job back changes no order."""
    result = upstream(*arguments, **keywords)
    given = notes.named(upstream, arguments, keywords)
    shared = dict(enumerate(notes.read_note(FIX, given["input_dir"]) or []))
    own = dict(enumerate(notes.read_note(FIX, given["input_dir"], given["process_index"]) or []))
    for index, loader in enumerate(given["dataloaders"]):
        order, note = _order_of(loader), shared.get(index)
        if order is None:
            outcome = "its epoch starts from 0 unless the script calls the loader's set_epoch"
            coverage.covers(FIX, loaders.unknown_part(loader), outcome)
        elif (
            note and not order.is_in_use and loader.iteration == 0 and note.get("identity") == loaders.identity(loader)
        ):
            note = note | {"torchs": (own.get(index) or {}).get("torchs")}
            order.unfinished, order.loaded = None, _Loaded(weakref.ref(loader), note, loaders.generator_state(loader))
            loader.set_epoch(note["epoch"])
    return result


def _watched(batches: Iterator[Any], loader: Any, order: _Order) -> Iterator[Any]:
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    loaded, order.loaded = order.loaded, None
    prepared = loaded.loader() if loaded else None
    skips = prepared is not None and loader is not prepared
    has_set_generator = loaded is not None and _set_generator(loader, loaded, skips)
    own = _Pass(weakref.ref(loader), loader.iteration, loaders.generator_state(loader), torch.get_rng_state())
    if loaded and prepared is not None and skips:
        loader.iteration = own.epoch = loader.iteration or prepared.iteration  # Accelerate 1.9 does not hand it on
        own.advances = loaded.note["advances"]
        if loaded.note["torchs"] is not None:
            own.torchs = loaded.note["torchs"]
            batches = _begun_from(own.torchs, batches)
    hook = register_optimizer_step_post_hook(own.note_a_step) if loaded else None
    order.unfinished, has_ended = own, False
    try:
        for batch in batches:
            own.batches, own.is_at_last_batch = own.batches + 1, loader.end_of_dataloader
            order.is_in_use = order.is_in_use or own.batches > 1
            yield batch
            if hook and own.has_trained:
                hook.remove()
        has_ended = True
    finally:
        own.was_left = not has_ended
        if hook:
            hook.remove()
        if order.unfinished is own:
            order.unfinished = None if has_ended else own
            if loaded and prepared is not None:
                _end_first_pass(own, order, loaded, has_set_generator)


def _set_generator(loader: Any, loaded: _Loaded, skips: bool) -> bool:
    generator = loaders.generator_of(loader)
    if generator is None or not generator.get_state().equal(loaded.stock_generator):
        return False
    if loaded.note["was_left"] and not skips:  # the script may mean that epoch again, or the next
        outcome = "the order starts again, unless the script skips into that epoch, replays or seeds each epoch"
        return coverage.covers(FIX, "a save after an epoch that was left early", outcome)
    generator.set_state(loaded.note["generator"])
    return True


def _begun_from(state: Any, batches: Iterator[Any]) -> Iterator[Any]:
    """Starting an epoch draws from torch's generator: the workers' seed, and in one process the order too."""
    import torch

    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(state)
        first = list(itertools.islice(batches, 1))
    yield from first
    yield from batches


def _end_first_pass(own: _Pass, order: _Order, loaded: _Loaded, has_set_generator: bool) -> None:
    import torch

    prepared: Any = loaded.loader()
    is_a_look = own.was_left and own.batches == 1 and not own.has_trained
    if is_a_look or own.batches == 0:  # the second skips all of an epoch that had ended. The next pass is the first
        if has_set_generator:
            loaders.generator_of(prepared).set_state(loaded.stock_generator)
        if own.batches == 0 and loaded.note["torchs"] is None:
            torch.set_rng_state(own.torchs)
        order.unfinished, order.loaded = None, loaded
    elif own.loader() is not prepared:
        if own.advances and not own.was_left and prepared.iteration == own.epoch:
            prepared.set_epoch(own.epoch + 1)
    elif not own.has_trained:
        _go_back_to_stock(prepared, own, loaded, has_set_generator)


def _go_back_to_stock(loader: Any, own: _Pass, loaded: _Loaded, has_set_generator: bool) -> None:
    """A pass without training: the script replays the past itself, which is right from stock's state alone."""
    import torch

    if own.epoch == loaded.note["epoch"]:
        loader.set_epoch(loader.iteration - own.epoch)
    if has_set_generator:
        generator = loaders.generator_of(loader)
        generator.set_state(loaded.stock_generator)
        if loader.generator is generator:  # from which the workers' seed is drawn first
            torch.empty((), dtype=torch.int64).random_(generator=generator)
        # Accelerate's loaders stay a batch ahead.
        for _ in itertools.islice(loaders.batch_sampler_of(loader), own.batches + 1 if own.was_left else None):
            pass


def _note(loader: Any) -> dict[str, Any] | None:
    """An epoch that is under way is noted by its start, from which a script skips to where it was."""
    from accelerate import PartialState

    if (order := _order_of(loader)) is None:
        return None
    if order.loaded:
        return order.loaded.note
    own, epoch, generator, torchs = order.unfinished, loader.iteration, loaders.generator_state(loader), None
    advances = epoch > 0 if own is None else own.advances or own.loader() is loader
    if own and not own.is_at_last_batch:
        epoch, generator, torchs = own.epoch, own.generator, own.torchs
    elif own and advances:
        epoch = own.epoch + 1
    if not PartialState().is_local_main_process:  # the others take its generator as each pass begins
        return {"torchs": torchs}
    was_left = own is not None and own.was_left and not own.is_at_last_batch
    note = {"identity": loaders.identity(loader), "epoch": epoch, "generator": generator, "torchs": torchs}
    return note | {"advances": advances, "was_left": was_left}


def _order_of(loader: Any) -> _Order | None:
    return _orders.setdefault(loaders.sampler_of(loader), _Order()) if loaders.is_known_and_shuffled(loader) else None
