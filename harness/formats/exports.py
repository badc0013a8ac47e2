"""A DCP or safetensors folder that the converter wrote has a list of its files. Nothing else may be deleted.

The list is one line of JSON with the names, which is written before any of them, and one with their CRCs.
"""

from __future__ import annotations

import functools
import json
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from harness.formats.files import integrity
from harness.formats.plan import ConversionPlan, Job, RunJobs
from harness.formats.universal.destination import Ownership
from harness.formats.universal.ownership import Claim, Inventory

FILE_LIST = ".roundtrip.jsonl"
_FORMAT = 1
_Write = Callable[[Path, RunJobs], dict[str, int] | None]  # may return the CRCs of some of its files


def export_plan(names: Iterable[str], copied: list[Path], write: _Write, passing: Sequence[str] = ()) -> ConversionPlan:
    """`write` makes the files of those names. The `copied` ones go beside them. `passing` ones are there meanwhile."""
    listed = sorted({*names, *(file.name for file in copied)})

    def write_all(folder: Path, run: RunJobs) -> None:
        _append(folder, {"format": _FORMAT, "files": [*listed, *passing]})
        for file in copied:
            shutil.copyfile(file, folder / file.name)
        crcs = write(folder, run) or {}

        def add_crc(name: str) -> None:
            crcs[name] = integrity.crc_of(folder / name)

        rest = [name for name in listed if name not in crcs]
        jobs: list[Job] = [(functools.partial(add_crc, name), (folder / name).stat().st_size) for name in rest]
        run("listing", jobs)
        _append(folder, {"crcs": dict(sorted(crcs.items()))})

    return ConversionPlan(_EXPORT, Claim({FILE_LIST, *listed, *passing}), [], write_all, other_inputs=copied)


def _append(folder: Path, line: dict[str, Any]) -> None:
    with (folder / FILE_LIST).open("a", encoding="ascii") as file:
        file.write(json.dumps(line) + "\n")


def _line(folder: Path, number: int, key: str, kind: type) -> Any:
    try:
        found = json.loads((folder / FILE_LIST).read_bytes().splitlines()[number])[key]
    except (OSError, ValueError, LookupError, TypeError):
        return kind()
    return found if isinstance(found, kind) else kind()


def _claim_in(folder: Path) -> Claim:
    files = _line(folder, 0, "files", list)
    return Claim({FILE_LIST, *map(str, files)}) if files else Claim()


def _take_inventory(folder: Path, claim: Claim) -> Inventory:
    """No converter makes a link, so none is followed. Without the list, no file there is ours."""
    files = claim.files if (folder / FILE_LIST).is_file() else set()
    folders = {name.rpartition("/")[0] for name in claim.files}  # a kill can leave these empty, without the list
    inventory, waiting = Inventory(), [""]
    while waiting:
        prefix = waiting.pop()
        with os.scandir(f"{folder}/{prefix}") as entries:
            for entry in entries:
                name = prefix + entry.name
                if entry.is_dir(follow_symlinks=False) and name in folders:
                    inventory.folders.append(name)
                    waiting.append(f"{name}/")
                elif entry.is_file(follow_symlinks=False) and name in files:
                    inventory.files.append(name)
                else:
                    inventory.strangers.append(name)
    return inventory


def _overwritten(folder: Path, files: list[str]) -> list[str]:
    crcs = _line(folder, 1, "crcs", dict)
    # A power cut leaves a file empty, and then there is nothing to lose.
    written = [name for name in files if name != FILE_LIST and (folder / name).stat().st_size]
    return [name for name in written if integrity.crc_of(folder / name) != crcs.get(name)]


_EXPORT = Ownership(FILE_LIST, _claim_in, _take_inventory, _overwritten, has_pointer=False)
