"""The files in and beside a checkpoint that are not DeepSpeed's: Trainer's, Accelerate's and the user's."""

from __future__ import annotations

import fnmatch
import os
import re
from collections.abc import Collection
from pathlib import Path

from harness.checkpoint.diffing import allowances, trees
from harness.checkpoint.diffing.file_contents import read_contents, same_file_bytes
from harness.checkpoint.diffing.notes import listed
from harness.checkpoint.diffing.side import Side, files_under
from harness.checkpoint.folders import holds_checkpoint
from harness.results import Comparison, Difference

# Trainer's output folder has its other files too, and may hold a conversion without being a checkpoint.
_OF_A_FRONT_END = ("scheduler.pt", "rng_state*.pth", "scheduler.bin", "random_states_*.pkl", "custom_checkpoint_*.pkl")
_OF_A_RANK = re.compile(r"rng_state(_\d+)?\.pth|random_states_\d+\.pkl")
_GATHERED_WEIGHTS = re.compile(r"(pytorch_model|model)(-\d+-of-\d+)?\.(bin|safetensors)(\.index\.json)?")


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
    for folder in (first, second):
        own, checkpoints = _beside(folder, expected, actual) if folder else ([], [])
        if checkpoints:
            comparison.not_compared.append(f"{listed(checkpoints)} in {folder}: other checkpoints")
        if own and not (first and second):
            comparison.not_compared.append(
                f"{listed(own)} in {folder}: the other checkpoint has no such folder around it"
            )
        names.append(own)
    if first and second:
        comparison.add(_compare_files(expected, actual, (first, second), names))
    return comparison


def _surroundings(side: Side) -> Path | None:
    """The folder that was named and holds `latest`, or the one in which Trainer or Accelerate put the checkpoint."""
    was_named = side.given != side.folder
    folder = side.given if was_named else Path(os.path.abspath(side.folder)).parent  # noqa: PTH100  (not past a link)
    try:
        names = [entry.name for entry in folder.iterdir()]
    except OSError:  # a folder may be entered and not be listed
        names = []
    is_trainers = "latest" in names and "trainer_state.json" in names
    if is_trainers or any(fnmatch.filter(names, pattern) for pattern in _OF_A_FRONT_END):
        return folder
    return folder if was_named and side.is_native else None


def _beside(folder: Path, expected: Side, actual: Side) -> tuple[list[str], list[str]]:
    """The files, and the names of other checkpoints."""
    names, checkpoints = [], []
    compared = [expected.folder.resolve(), actual.folder.resolve()]
    for entry in sorted(folder.iterdir()):
        if not entry.is_dir():
            names.append(entry.name)
        elif entry.resolve() in compared:
            continue
        elif holds_checkpoint(entry) or any(path.is_relative_to(entry.resolve()) for path in compared):
            checkpoints.append(entry.name)
        else:
            names += [f"{entry.name}/{name}" for name in files_under(entry)]
    names = [name for name in names if name not in allowances.FILES]
    expected.watch.add(folder / name for name in names)
    return names, checkpoints


def _compare_files(expected: Side, actual: Side, folders: tuple[Path, Path], names: list[list[str]]) -> Comparison:
    comparison, first, second = Comparison(), set(names[0]), set(names[1])
    left_out: dict[str, list[str]] = {}
    for name in sorted(first | second):
        paths, in_both = [folder / name for folder in folders], name in first and name in second
        if _OF_A_RANK.fullmatch(name) and expected.ranks != actual.ranks:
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
            comparison.add(_compare_contents(name, paths, expected.layout == actual.layout))
    comparison.not_compared += [f"{listed(files)}: {reason}" for reason, files in left_out.items()]
    return comparison


def _was_not_gathered(name: str, lacking: Side, having: Side) -> bool:
    return bool(_GATHERED_WEIGHTS.fullmatch(name)) and lacking.checkpoint.zero == 3 and lacking.layout != having.layout


def _compare_contents(name: str, paths: list[Path], one_layout: bool) -> Comparison:
    first, second = map(read_contents, paths)
    if first is None or second is None:
        sizes = [path.stat().st_size for path in paths]
        actual = f"{sizes[1]:,} bytes" if sizes[0] != sizes[1] else f"{sizes[1]:,} other bytes"
        return Comparison(differences=[Difference(name, "file", expected=f"{sizes[0]:,} bytes", actual=actual)])
    comparison = Comparison()
    excused: dict[str, list[str]] = {}
    for path, difference in trees.walk(name, first[0], second[0]):
        if allowance := allowances.find(name, path, one_layout):
            excused.setdefault(allowance[1], []).append(allowance[0])
        else:
            comparison.differences.append(difference)
    comparison.not_compared += [f"{name} {listed(keys)}: not the same, but {why}" for why, keys in excused.items()]
    return comparison
