"""Reads a DCP folder's `.metadata`, which is a pickle that lists every item and where it lies."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from harness.errors import CheckpointError
from harness.formats.dcp.chunks import Chunk, Place, tensor_of_chunks, why_not_whole
from harness.formats.dcp.nesting import Items, KeyPath, dotted
from harness.formats.files import pickles
from harness.formats.files.changes import Watch
from harness.formats.files.stand_ins import with_tensors

METADATA = ".metadata"
_DATA_FILES = "*.distcp"
_RANK = re.compile(r"__(\d+)_")


@dataclass
class Folder:
    items: Items = field(default_factory=dict)
    places: dict[KeyPath, Place] = field(default_factory=dict)  # of the items that are no tensors
    files: list[Path] = field(default_factory=list)

    @property
    def ranks(self) -> int:
        return len({match[1] for file in self.files if (match := _RANK.match(file.name))})


def looks_like_dcp(folder: Path) -> bool:
    return (folder / METADATA).is_file() or any(folder.glob(_DATA_FILES))


def read_folder(folder: Path, strict: bool, watch: Watch) -> Folder:
    """Reads the items that are no tensors, and checks that each tensor is whole."""
    file, present = folder / METADATA, sorted(folder.glob(_DATA_FILES))
    watch.add([file, *present])
    if not file.exists():
        if any(folder.glob(f"__*{METADATA}")):
            raise CheckpointError(
                f"{folder}: each rank saved on its own (use_collectives=False), which is not supported"
            )
        raise CheckpointError(f"{file}: the file is missing. It is written last, so the save did not finish")
    try:
        saved = pickles.load_bare(file).state
        places = {_index(index.state): _place(folder, info.state) for index, info in saved["storage_data"].items()}
        used = _check_files(places, present, strict)
        watch.add(used)
        contents = Folder(files=[file, *used])
        _add_items(contents, saved, places, file)
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise CheckpointError(f"{file}: it is damaged, or is not DCP's ({type(error).__name__}: {error})") from None
    return contents


def _index(saved: dict[str, Any]) -> tuple[str, tuple[int, ...] | None]:
    return saved["fqn"], None if saved.get("offset") is None else tuple(saved["offset"])


def _place(folder: Path, saved: dict[str, Any]) -> Place:
    name = saved["relative_path"]
    if Path(name).name != name or "\0" in name or min(saved["offset"], saved["length"]) < 0:
        raise ValueError(f"it names the file {name!r} at byte {saved['offset']}")
    if transforms := saved.get("transform_descriptors"):
        raise CheckpointError(f"{folder / name}: it was saved through {', '.join(transforms)}, which is not supported")
    return Place(folder / name, saved["offset"], saved["length"])


def _check_files(places: dict[Any, Place], present: list[Path], strict: bool) -> list[Path]:
    """Returns the files of this save. A rank that had nothing to write leaves an empty one."""
    ends: dict[Path, int] = {}
    for place in sorted(places.values()):
        if place.start < ends.get(place.file, 0):
            raise ValueError(f"two items overlap at byte {place.start} of {place.file.name}")
        ends[place.file] = place.start + place.length
    for file, end in ends.items():
        if not file.is_file():
            raise CheckpointError(f"{file}: the file is missing")
        if (size := file.stat().st_size) != end:
            cause = "the file is truncated, or" if size < end else "the file is"
            raise CheckpointError(
                f"{file}: {cause} from another save: it has {size:,} bytes, and {METADATA} says {end:,}"
            )
    empty = [file for file in present if file not in ends and not file.stat().st_size]
    if strict and (stale := [file for file in present if file not in ends and file not in empty]):
        raise CheckpointError(
            f"{stale[0]}: it is no part of the save that {METADATA} describes; two runs have saved here. If the last "
            "save finished, remove the file or pass --no-strict"
        )
    return [*ends, *empty]


def _add_items(contents: Folder, saved: dict[str, Any], places: dict[Any, Place], file: Path) -> None:
    described = saved["state_dict_metadata"]
    paths = saved["planner_data"] or {key: (key,) for key in described}
    if lost := (paths.keys() ^ described.keys()) | ({key for key, _ in places} - described.keys()):
        raise ValueError(f"{min(lost)} is in only some of its lists")
    for key, saved_path in paths.items():  # in the order of the state_dict
        path = tuple(saved_path)
        if dotted(path) != key or any(isinstance(part, int) and not 0 <= part <= len(paths) for part in path):
            raise ValueError(f"{key} has the path {path}")
        if described[key].source[1] == "BytesStorageMetadata":
            place = contents.places[path] = places[key, None]
            contents.items[path] = with_tensors(place.load(f"the item {key}"))
        else:
            contents.items[path] = _tensor(key, described[key].state, places, file)


def _tensor(key: str, saved: dict[str, Any], places: dict[Any, Place], file: Path) -> Any:
    shape, properties, chunks = tuple(saved["size"]), saved["properties"].state, []
    dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"{key} has no type")
    for chunk in saved["chunks"]:
        offsets, sizes = tuple(chunk.state["offsets"]), tuple(chunk.state["sizes"])
        if math.prod(sizes):
            if (key, offsets) not in places:
                raise CheckpointError(f"{file}: {key} is not whole: no file holds its chunk at {list(offsets)}")
            chunks.append(Chunk(offsets, sizes, places[key, offsets]))
    chunks.sort()
    if reason := why_not_whole(shape, chunks):
        raise CheckpointError(f"{file}: {key} is not whole: {reason}")
    return tensor_of_chunks(key, shape, dtype, chunks)
