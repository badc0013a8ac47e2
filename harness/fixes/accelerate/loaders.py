"""Finds what shuffles a prepared loader."""

from __future__ import annotations

from typing import Any

from harness.fixes import coverage

CLASSES = ("accelerate.data_loader:DataLoaderShard", "accelerate.data_loader:DataLoaderDispatcher")
_SEEDABLE = "accelerate.data_loader:SeedableRandomSampler"  # which goes by the epoch alone
_DRAWING = tuple(f"torch.utils.data.sampler:{kind}RandomSampler" for kind in ("", "Subset", "Weighted"))


def is_known_and_shuffled(loader: Any) -> bool:
    if coverage.unknown_class(loader, *CLASSES) or loader.use_stateful_dataloader:
        return False
    return not coverage.unknown_class(sampler_of(loader), _SEEDABLE, *_DRAWING)


def unknown_part(loader: Any) -> str | None:
    """Of any other loader, what may go by the epoch."""
    if unknown := coverage.unknown_class(loader, *CLASSES):
        return unknown
    if loader.use_stateful_dataloader:
        return "use_stateful_dataloader"
    parts = [part for part in (sampler_of(loader), loader.dataset) if hasattr(part, "set_epoch")]
    return coverage.unknown_class(parts[0]) if parts else None


def batch_sampler_of(loader: Any) -> Any:
    import torch

    return loader.sampler if isinstance(loader.sampler, torch.utils.data.BatchSampler) else loader.batch_sampler


def sampler_of(loader: Any) -> Any:
    """The innermost, which a loader that skips batches shares with the one that it was made of."""
    batches = batch_sampler_of(loader)
    while hasattr(batches, "batch_sampler"):
        batches = batches.batch_sampler
    return getattr(batches, "sampler", batches)


def generator_of(loader: Any) -> Any:
    """None where the order comes from the epoch, or from torch's own generator."""
    sampler = sampler_of(loader)
    return None if coverage.unknown_class(sampler, *_DRAWING) else sampler.generator


def generator_state(loader: Any) -> Any:
    generator = generator_of(loader)
    return None if generator is None else generator.get_state()


def identity(loader: Any) -> list[int | None]:
    """A script that resumes with another seed or other data wants another order."""
    sampler, generator = sampler_of(loader), generator_of(loader)
    seed = getattr(sampler, "initial_seed", None) if generator is None else generator.initial_seed()
    return [len(sampler), seed]
