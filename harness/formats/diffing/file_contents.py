"""Reads a file of any kind that a front end saves, without running anything in it."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from harness.errors import CheckpointError
from harness.formats.files import integrity, pickles
from harness.formats.files.stored import CHUNK
from harness.formats.safetensors.file import read_file

_SETS_OF_AN_ADAPTER = ("target_modules", "exclude_modules")  # PEFT writes them in an order that changes by process


def same_file_bytes(first: Path, second: Path) -> bool:
    if first.stat().st_size != second.stat().st_size:
        return False
    with integrity.opened(first) as one, integrity.opened(second) as other:
        while chunk := one.read(CHUNK):
            if chunk != other.read(CHUNK):
                return False
    return True


def read_contents(path: Path) -> tuple[Any] | None:
    """None for a file that is known only by its bytes, which a damaged one is too."""
    try:
        if path.suffix == ".json":
            return (_json(path),)
        if path.suffix == ".safetensors":
            return (_safetensors(path),)
        if integrity.saved_name(path):
            return (pickles.load(path, lazy=True, verify=True),)
    except (CheckpointError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        pass
    return None


def _json(path: Path) -> Any:
    with integrity.opened(path) as file:
        content = json.load(file)
    for key in _SETS_OF_AN_ADAPTER if path.name == "adapter_config.json" else ():
        if isinstance(content.get(key), list):
            content[key].sort()
    return content


def _safetensors(path: Path) -> dict[str, Any]:
    tensors, metadata = read_file(path)
    return {"__metadata__": metadata} | tensors
