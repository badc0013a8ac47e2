"""The files in and beside a checkpoint that are not DeepSpeed's: Trainer's, Accelerate's and the user's."""

from __future__ import annotations

import fnmatch
import os
import re
from collections.abc import Collection
from pathlib import Path

from harness.formats.diffing import allowances, trees
from harness.formats.diffing.file_contents import read_contents, same_file_bytes
from harness.formats.diffing.notes import listed
from harness.formats.diffing.side import Side, files_under
from harness.formats.folders import holds_checkpoint
from harness.formats.stamps import STAMP
from harness.results import Comparison, Difference

# Trainer's output folder has its other files too, and may hold a conversion without being a checkpoint.
_OF_A_FRONT_END = ("scheduler.pt", "rng_state*.pth", "scheduler.bin", "random_states_*.pkl", "custom_checkpoint_*.pkl")
OF_A_RANK = re.compile(r"rng_state(_\d+)?\.pth|random_states_\d+\.pkl")
_LOG = re.compile(r".*\.(log|out|err)|(.*/)?events\.out\.tfevents\..*|wandb/.*")
GATHERED_WEIGHTS = re.compile(r"(pytorch_model|model)(-\d+-of-\d+)?\.(bin|safetensors)(\.index\.json)?")


def compare_inside(expected: Side, actual: Side, accounted: tuple[Collection[str], Collection[str]]) -> Comparison:
    """`accounted` are each side's files that have been checked in another way."""
    comparison, names = Comparison(), []
    both_stock = expected.is_stock and actual.is_stock and expected.layout == actual.layout
    for side, other, checked in ((expected, actual, accounted[0]), (actual, expected, accounted[1])):
        own = [name for name in side.other_files() if both_stock or name not in checked]
        if side.is_stock and any(name.startswith("tmp/") for name in own):
            comparison.not_compared.append(f"{side.folder / 'tmp'}: the stock converter works there")
            own = [name for name in own if not name.startswith("tmp/")]
        if side.is_native and not other.is_native and (alone := sorted(set(own) - set(other.names))):
            comparison.not_compared.append(f"{listed(alone)} in {side.folder}: a conversion leaves such files behind")
            own = sorted(set(own) - set(alone))
        names.append(own)
    comparison.add(_compare_files(expected, actual, (expected.folder, actual.folder), names))
    return comparison


def compare_beside(expected: Side, actual: Side) -> Comparison:
    first, second = _surroundings(expected), _surroundings(actual)
    if first and second and first.samefile(second):
        return Comparison()
    comparison, names = Comparison(), []
    for side, folder in ((expected, first), (actual, second)):
        if folder and first and second:
            names.append(_beside(folder, expected, actual, comparison))
        elif folder and (own := _beside(folder, expected, actual, comparison)):
            reason = "the other checkpoint has no such folder around it"
            comparison.not_compared.append(f"{listed(own)} in {folder}: {reason}")
        elif not folder and (own := _beside_a_tag(side, expected, actual)):
            reason = "to compare them too, name the folders that hold 'latest'"
            comparison.not_compared.append(f"{listed(own)} beside {side.given}: {reason}")
    if first and second:
        expected.watch.add(folder / name for folder, own in zip((first, second), names, strict=True) for name in own)
        comparison.add(_compare_files(expected, actual, (first, second), names))
    return comparison


def _parent(side: Side) -> Path:
    return Path(os.path.abspath(side.folder)).parent  # noqa: PTH100  (not past a link)


def _names_in(folder: Path) -> list[str]:
    try:
        return sorted(entry.name for entry in folder.iterdir())
    except OSError:  # a folder may be entered and not be listed
        return []


def _surroundings(side: Side) -> Path | None:
    """The folder that was named and holds `latest`, or the one in which Trainer or Accelerate put the checkpoint."""
    if side.given != side.folder:
        return side.given
    names = _names_in(_parent(side))
    is_trainers = "latest" in names and "trainer_state.json" in names
    return _parent(side) if is_trainers or any(fnmatch.filter(names, pattern) for pattern in _OF_A_FRONT_END) else None


def _beside_a_tag(side: Side, expected: Side, actual: Side) -> list[str]:
    """The files in the folder that a script saved into, which may belong to the save."""
    folder = _parent(side)
    names = _names_in(folder)
    if not side.is_native or "latest" not in names or _parent(expected) == _parent(actual):
        return []
    return [name for name in names if name not in allowances.FILES and (folder / name).is_file()]


def _beside(folder: Path, expected: Side, actual: Side, comparison: Comparison) -> list[str]:
    """The files to compare. What else is there is named in `comparison`."""
    names: list[str] = []
    left_out: dict[str, list[str]] = {}
    compared = [expected.folder.resolve(), actual.folder.resolve()]
    for entry in (folder / name for name in _names_in(folder)):
        if not entry.is_dir():
            names.append(entry.name)
        elif entry.resolve() in compared:
            continue
        elif not os.access(entry, os.R_OK | os.X_OK):
            left_out.setdefault("cannot be read", []).append(entry.name)
        elif holds_checkpoint(entry) or any(path.is_relative_to(entry.resolve()) for path in compared):
            left_out.setdefault("other checkpoints", []).append(entry.name)
        else:
            names += [f"{entry.name}/{name}" for name in files_under(entry)]
    if logs := [name for name in names if _LOG.fullmatch(name)]:
        left_out["logs, which no load reads"] = logs
    comparison.not_compared += [f"{listed(own)} in {folder}: {reason}" for reason, own in left_out.items()]
    return [name for name in names if name not in allowances.FILES and not _LOG.fullmatch(name)]


def _compare_files(expected: Side, actual: Side, folders: tuple[Path, Path], names: list[list[str]]) -> Comparison:
    comparison, first, second = Comparison(), set(names[0]), set(names[1])
    left_out: dict[str, list[str]] = {}
    for name in sorted(first | second):
        paths, in_both = [folder / name for folder in folders], name in first and name in second
        if OF_A_RANK.fullmatch(name) and expected.ranks != actual.ranks:
            left_out.setdefault("each is one rank's, and the ranks are not the same", []).append(name)
        elif not in_both and _was_not_gathered(name, *((actual, expected) if name in first else (expected, actual))):
            left_out.setdefault("ZeRO-3 saves it only when it is told to gather the weights", []).append(name)
        elif not in_both:
            comparison.differences.append(Difference(name, "file", kind="missing" if name in first else "extra"))
        elif not any(path.is_file() for path in paths):
            left_out.setdefault("not a regular file", []).append(name)
        elif not all(path.is_file() for path in paths):
            kinds = ["a file" if path.is_file() else "no regular file" for path in paths]
            comparison.differences.append(Difference(name, "file", expected=kinds[0], actual=kinds[1]))
        elif not same_file_bytes(*paths):
            comparison.add(compare_contents(name, paths, expected.layout == actual.layout))
    comparison.not_compared += [f"{listed(files)}: {reason}" for reason, files in left_out.items()]
    return comparison


def _was_not_gathered(name: str, lacking: Side, having: Side) -> bool:
    return bool(GATHERED_WEIGHTS.fullmatch(name)) and lacking.checkpoint.zero == 3 and lacking.layout != having.layout


def compare_contents(name: str, paths: list[Path], one_layout: bool) -> Comparison:
    first, second = map(read_contents, paths)
    if first is None or second is None:
        sizes = [path.stat().st_size for path in paths]
        actual = f"{sizes[1]:,} bytes" if sizes[0] != sizes[1] else f"{sizes[1]:,} other bytes"
        return Comparison(differences=[Difference(name, "file", expected=f"{sizes[0]:,} bytes", actual=actual)])
    comparison = Comparison()
    excused: dict[str, list[str]] = {}
    for path, difference in trees.walk(name, first[0], second[0]):
        if len(path) == 1 and path[0].startswith(STAMP) and difference.kind in ("missing", "extra"):
            continue  # a note of the fixes, which only one of the runs had
        if allowance := allowances.find(name, path, one_layout):
            excused.setdefault(allowance[1], []).append(allowance[0])
        else:
            comparison.differences.append(difference)
    comparison.not_compared += [f"{name} {listed(keys)}: not the same, but {why}" for why, keys in excused.items()]
    return comparison
