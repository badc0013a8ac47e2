"""What `latest` and `latest_universal` name. It serves any layout, and never raises."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from harness.errors import CheckpointError
from harness.formats.files import pickles
from harness.formats.folders import model_file_name


def tag_in(pointer: Path) -> str | None:
    try:
        return pointer.read_text().strip() or None
    except (OSError, UnicodeError):
        return None


def first_model_file(folder: Path) -> dict[str, Any] | None:
    """Of the later step, if saves at two stages have each left one."""
    found = []
    for dp_rank in (None, 0):
        try:
            content = pickles.load(folder / model_file_name(0, dp_rank), lazy=True)
        except CheckpointError:
            continue
        if isinstance(content, dict) and isinstance(content.get("global_steps"), int):
            found.append(content)
    return max(found, key=lambda content: content["global_steps"], default=None)


def saved_step(folder: Path) -> int | None:
    content = first_model_file(folder)
    return None if content is None else content["global_steps"]
