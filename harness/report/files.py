"""Report files."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from harness.errors import HarnessError, InputError
from harness.results import Report, json_safe


def check_writable(path: Path) -> None:
    """Before a run, so that its results are not lost to a typing mistake."""
    try:
        is_folder, is_in_place = path.is_dir(), _is_written_in_place(path)
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}") from None
    if is_folder:
        raise InputError(f"{path}: this is a folder; name a file")
    if path.exists() and not os.access(path, os.W_OK):
        raise InputError(f"{path}: cannot be written, because it is read-only")
    existing = next(folder for folder in path.absolute().parents if folder.exists())
    if not is_in_place and not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise InputError(f"{path}: cannot be written, because {existing} is not a writable folder")
    if path.suffix.lower() in (".yaml", ".yml", ".py") and path.exists():
        raise InputError(f"{path}: a report would overwrite this file; name another")


def write_text(path: Path, content: str) -> None:
    """Whole or not at all."""
    data = content.encode(errors="backslashreplace")
    try:
        if _is_written_in_place(path):
            path.write_bytes(data)
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name[:50]}.{os.getpid()}")
        try:
            draft.write_bytes(data)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise HarnessError(f"{path}: cannot be written: {error.strerror}") from None


def append_text(path: Path, content: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(content)
    except OSError as error:
        raise HarnessError(f"{path}: cannot be written: {error.strerror}") from None


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps(json_safe(content), indent=1, allow_nan=False) + "\n")


def _is_written_in_place(path: Path) -> bool:
    return path.is_symlink() or (path.exists() and not path.is_file())  # such as /dev/stdout


def write_report(report: Report, json_file: Path | None, html_file: Path | None, summary_file: Path | None) -> None:
    if json_file:
        write_json(json_file, report.to_json())
    if html_file:
        from harness.report import html

        write_text(html_file, html.render(report))
    if summary_file:
        from harness.report import markdown

        append_text(summary_file, markdown.render(report) + "\n")
