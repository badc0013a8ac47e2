"""Compares what both runs saved after the resume. That shows state which only the script knows, such as an EMA."""

from __future__ import annotations

import re
from pathlib import Path

from harness.commands.verify import generators
from harness.commands.verify.recording import Outcome, Parting, Recording
from harness.formats.diffing import allowances, trees
from harness.formats.diffing.file_contents import read_contents, same_file_bytes
from harness.formats.diffing.notes import listed
from harness.results import Difference

_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_OF_THE_CLOCK = {"time", "timestamp", "date", "elapsed", "seconds", "runtime", "duration", "walltime", "pid"}
_OF_THE_COMMAND = {"args", "arguments", "argv", "config", "cfg", "hparams", "hyper"}
_OF_A_GENERATOR = {"rng", "random", "generator", "generators"}
_ARRAYS = (".npy", ".npz")  # equal arrays give equal bytes


def compare_later_saves(first: Recording, resumed: Recording, outcome: Outcome) -> Parting | None:
    names = first.later_files, resumed.later_files
    if not any(names):
        outcome.not_compared.append(
            "what the script keeps outside its models, optimizers and schedulers, such as an EMA in a dict: "
            "only a second save shows that, and --steps ended before one"
        )
        return None
    pairs = [(name, name) for name in names[0] if name in names[1]]
    alone = [name for name in names[0] if name not in names[1]], [name for name in names[1] if name not in names[0]]
    if len(alone[0]) == len(alone[1]):  # a name may hold the time, or the number of the run
        pairs += zip(*alone, strict=True)
    if any(alone):
        saved = [listed(own) if own else "nothing" for own in alone]
        outcome.warnings.append(f"the resumed run saved {saved[1]} where the uninterrupted run saved {saved[0]}")
    differences = []
    for pair in pairs:
        paths = first.folder / "out" / pair[0], resumed.folder / "out" / pair[1]
        outcome.elements += 1
        if not same_file_bytes(*paths):
            differences += _differences(pair[0], paths, _have_other_generators(first, resumed), outcome)
    if not differences:
        return None
    found = differences[0]
    cause = (
        f"the next save differs in {found.state} of {found.param}: the script keeps it itself, and did not restore it"
    )
    return Parting(first.last_step, cause, differences)


def _have_other_generators(first: Recording, resumed: Recording) -> bool:
    ranks = zip(first.ranks, resumed.ranks, strict=True)
    return any(generators.differing(one.compared[-1], other.compared[-1]) for one, other in ranks)


def _differences(name: str, paths: tuple[Path, Path], other_generators: bool, outcome: Outcome) -> list[Difference]:
    if name.endswith(_ARRAYS):
        return [Difference(name, "the content", expected="the same bytes", actual="other bytes")]
    one, other = map(read_contents, paths)
    if one is None or other is None:
        outcome.not_compared.append(f"{name}: its bytes differ, but it is of a kind that cannot be read")
        return []
    differences = []
    excused: dict[str, list[str]] = {}
    for path, difference in trees.walk(name, one[0], other[0]):
        if why := _excuse(name, path, difference, other_generators):
            excused.setdefault(why, []).append(difference.state)
        else:
            differences.append(difference)
    outcome.not_compared += [f"{name} {listed(places)}: not the same, but {why}" for why, places in excused.items()]
    return differences


def _excuse(name: str, path: tuple[str, ...], difference: Difference, other_generators: bool) -> str | None:
    if allowance := allowances.find(Path(name).name, path, one_layout=True):
        return allowance[1]
    values = difference.expected, difference.actual
    # A generator's state is whole numbers, which the weights of a GAN's generator are not.
    are_whole = all(isinstance(value, int | float) and float(value).is_integer() for value in values)
    if other_generators and are_whole and _words(Path(name).name, *path) & _OF_A_GENERATOR:
        return "that is a generator which these steps did not depend on"
    if difference.index or difference.kind == "shape":  # a tensor may be named `time_embedding`
        return None
    if _words(*path[-1:]) & _OF_THE_CLOCK:
        return "that is a time"
    if _words(*path[:1]) & _OF_THE_COMMAND:
        return "that is a record of the command"
    if all(isinstance(value, str) and not value.startswith("torch.") for value in values):  # a dtype is no text
        return "that is text, such as a path or a date"
    return None


def _words(*names: str) -> set[str]:
    return {word.lower() for word in _WORDS.findall(" ".join(names))}
