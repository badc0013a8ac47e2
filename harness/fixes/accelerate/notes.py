"""What a fix notes at a save, for the load.

A note goes into Accelerate's file of random states. Stock code ignores it there, and a stock save into the same folder
replaces the file, so that no note outlives its checkpoint.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness.fixes.patching import Wrapper

# As `save_state` and `load_state` find them. Trainer calls neither.
SAVE = "accelerate.accelerator:save_accelerator_state"
LOAD = "accelerate.accelerator:load_accelerator_state"
TESTED = ">=1.9.0,<=1.16.0"


def noting(fix: str, note_of: Callable[[dict[str, Any]], Any]) -> Wrapper:
    """A wrapper for `SAVE`. `note_of` gets that call's arguments by name, and may give None for no note."""

    def save(upstream: Wrapper, *arguments: Any, **keywords: Any) -> Any:
        import torch

        result = upstream(*arguments, **keywords)
        given = named(upstream, arguments, keywords)
        if (note := note_of(given)) is not None:
            file = _state_file(given["output_dir"], given["process_index"])
            states = torch.load(file, weights_only=False)  # this process has just written it
            torch.save(states | {_key(fix): _without_numpy(note)}, file)
        return result

    return save


def named(function: Wrapper, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    return inspect.signature(function).bind(*arguments, **keywords).arguments


def state_files(folder: str) -> list[Path]:
    """One for each process that saved there, in their order."""
    return sorted(Path(folder).glob("random_states_*.pkl"), key=lambda file: (len(file.name), file.name))


def read_note(fix: str, folder: str, process: int | None = None) -> Any:
    """That of one process, or else the first, which serves those too that the saving run did not have. Or None."""
    from accelerate.utils import load

    files = state_files(folder) if process is None else [_state_file(folder, process)]
    try:
        return load(files[0]).get(_key(fix)) if files else None
    except Exception:  # Accelerate goes on without a file that it cannot read
        return None


def _without_numpy(note: Any) -> Any:
    """An epoch or a seed may be NumPy's. Accelerate would then refuse the whole file, and say nothing."""
    import numpy

    if isinstance(note, dict):
        return {name: _without_numpy(value) for name, value in note.items()}
    if isinstance(note, list):
        return list(map(_without_numpy, note))
    return note.item() if isinstance(note, numpy.generic) else note


def _state_file(folder: str, process: int) -> Path:
    return Path(folder, f"random_states_{process}.pkl")


def _key(fix: str) -> str:
    return f"optim_roundtrip_{fix.replace('-', '_')}"
