"""The files in and around two checkpoints of which at least one is not DeepSpeed's."""

from __future__ import annotations

from pathlib import Path

from harness.formats.diffing.file_contents import same_file_bytes
from harness.formats.diffing.notes import listed
from harness.formats.diffing.other_files import GATHERED_WEIGHTS, OF_A_RANK, compare_contents
from harness.results import Comparison, Difference


def compare_loose_files(
    first: dict[str, Path], second: dict[str, Path], one_kind: bool, one_layout: bool
) -> Comparison:
    comparison = Comparison()
    left_out: dict[str, list[str]] = {}
    same_ranks = set(filter(OF_A_RANK.fullmatch, first)) == set(filter(OF_A_RANK.fullmatch, second))
    for name in sorted(first | second):
        paths = [own[name] for own in (first, second) if name in own]
        if OF_A_RANK.fullmatch(name) and not same_ranks and not one_layout:
            left_out.setdefault("each is one rank's, and the ranks are not the same", []).append(name)
        elif not all(path.is_file() for path in paths):
            left_out.setdefault("not a regular file", []).append(name)
        elif len(paths) == 2:
            if not same_file_bytes(*paths):
                comparison.add(compare_contents(name, paths, one_layout))
        elif one_kind and not _is_left_over(name):
            comparison.differences.append(Difference(name, "file", kind="missing" if name in first else "extra"))
        else:
            left_out.setdefault("only one of the two has such a file", []).append(name)
    comparison.not_compared += [f"{listed(files)}: {reason}" for reason, files in left_out.items()]
    return comparison


def _is_left_over(name: str) -> bool:
    """An earlier save's file, or the weights that Trainer gathers under some settings. No resume reads them."""
    return name.endswith(".distcp") or bool(GATHERED_WEIGHTS.fullmatch(name))
