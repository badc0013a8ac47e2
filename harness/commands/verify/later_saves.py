"""Compares what both runs saved after the resume. That shows state which only the script knows, such as an EMA."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from harness.commands.verify import generators
from harness.commands.verify.recording import CheckOutcome, Parting, Recording
from harness.drivers.script import journal
from harness.errors import CheckpointError
from harness.formats.dcp.metadata import METADATA, read_folder
from harness.formats.dcp.nesting import dotted
from harness.formats.diffing import allowances, trees
from harness.formats.diffing.file_contents import read_contents, same_file_bytes
from harness.formats.diffing.notes import listed
from harness.formats.files.changes import Watch
from harness.formats.files.lazy import value_of
from harness.results import Difference

_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_OF_THE_CLOCK = {
    *("time", "times", "timestamp", "date", "elapsed", "sec", "second", "seconds", "runtime", "duration", "walltime"),
    *("throughput", "speed", "pid"),
}
_OF_THE_COMMAND = {
    *("args", "arguments", "argv", "config", "conf", "cfg", "hparams", "hyper", "options", "opts", "flags", "settings")
}
_OF_A_RESUME = {"resume", "resumed", "restart", "restarts"}
_OF_A_PATH = {"ckpt", "checkpoint", "path", "dir", "load", "from"}
_OF_A_GENERATOR = {"rng", "random", "generator", "generators"}
_OF_A_LOG = {"log", "logs", "history", "metrics", "results", "stats", "summary"}
_WORDS_OF_NUMPYS_STATE = 624
_ARRAYS = (".npy", ".npz")  # equal arrays give equal bytes
_SEVERAL_ARCHIVES = ".distcp"  # a reader would take it for its last one


def compare_later_saves(first: Recording, resumed: Recording, outcome: CheckOutcome) -> Parting | None:
    if not first.later_files:
        outcome.not_compared.append(
            "what the script keeps outside its models, optimizers and schedulers, such as an EMA in a dict: "
            "only a second save shows that, and --steps ended before one"
        )
    elif not resumed.later_files:
        cause = (
            f"the resumed run did not save {first.later_files[0]} as the uninterrupted run did: its count of steps "
            "was not restored, or it saves by the clock"
        )
        return Parting(first.last_step, cause, [Difference(first.later_files[0], "file", kind="missing")])
    else:
        outcome.not_compared.append(
            "anything that the script neither saves nor uses in a step, such as an EMA in a dict"
        )
    differences, other_generators = [], _other_generators(first, resumed)
    pairs = _pairs(first, resumed, outcome)
    dcp_folders = {Path(name).parent for name, _ in pairs if Path(name).name == METADATA}
    for names in pairs:
        paths = first.out / names[0], resumed.out / names[1]
        outcome.elements += 1
        if paths[0].name == METADATA:
            differences += _differences_in_dcp(names[0], paths, other_generators, outcome)
        elif names[0].endswith(_SEVERAL_ARCHIVES) and Path(names[0]).parent in dcp_folders:
            continue
        elif not same_file_bytes(*paths):
            differences += _differences(names[0], paths, other_generators, outcome)
    if not differences:
        return None
    found = differences[0]
    cause = (
        f"the next save differs in {found.state} of {found.param}: the script keeps it itself, and did not restore it"
    )
    return Parting(first.last_step, cause, differences)


def _pairs(first: Recording, resumed: Recording, outcome: CheckOutcome) -> list[tuple[str, str]]:
    """A file that only one run wrote again counts too, as when the best model so far is overwritten by a worse."""
    written = dict.fromkeys(first.later_files + resumed.later_files)
    shared = [name for name in written if (first.out / name).is_file() and (resumed.out / name).is_file()]
    due, got = ([name for name in run.later_files if name not in shared] for run in (first, resumed))
    if due or got:
        saved = [listed(names) if names else "nothing" for names in (got, due)]
        outcome.warnings.append(f"the resumed run saved {saved[0]} where the uninterrupted run saved {saved[1]}")
    pairs = [(name, name) for name in shared]
    if len(due) == len(got):  # a name may hold the time, or the number of the run
        return pairs + list(zip(due, got, strict=True))
    outcome.not_compared.append(f"{listed(due + got)}: only one of the runs saved it")
    return pairs


def _other_generators(first: Recording, resumed: Recording) -> set[str]:
    ranks = zip(first.ranks, resumed.ranks, strict=True)
    return {name for one, other in ranks for name in generators.differing(one.compared[-1], other.compared[-1])}


def _differences(
    name: str, paths: tuple[Path, Path], other_generators: set[str], outcome: CheckOutcome
) -> list[Difference]:
    if name.endswith(_ARRAYS):
        return [Difference(name, "the content", expected="the same bytes", actual="other bytes")]
    one, other = (None if name.endswith(_SEVERAL_ARCHIVES) else read_contents(path) for path in paths)
    if one is None or other is None:
        outcome.not_compared.append(f"{name}: its bytes differ, but it is of a kind that cannot be read")
        return []
    return _unexcused(name, trees.walk(name, one[0], other[0]), other_generators, outcome)


def _differences_in_dcp(
    metadata: str, paths: tuple[Path, Path], other_generators: set[str], outcome: CheckOutcome
) -> list[Difference]:
    """The folder is one file in effect, and is read an item at a time."""
    name = str(Path(metadata).parent)

    def walk() -> Iterator[trees.Found]:
        one, other = (read_folder(path.parent, False, Watch()).items for path in paths)
        for key in one | other:
            sides = ({dotted(key): value_of(items[key])} if key in items else {} for items in (one, other))
            for path, difference in trees.walk(name, *sides):
                yield trees.Found((*map(str, key), *path[1:]), difference)

    return _unexcused(name, _as_far_as_readable(name, walk(), outcome), other_generators, outcome)


def _as_far_as_readable(name: str, found: Iterator[trees.Found], outcome: CheckOutcome) -> Iterator[trees.Found]:
    try:
        yield from found
    except CheckpointError as error:
        outcome.not_compared.append(f"{name}: it cannot be read to its end: {error}")


def _unexcused(
    name: str, found: Iterable[trees.Found], other_generators: set[str], outcome: CheckOutcome
) -> list[Difference]:
    differences = []
    excused: dict[str, list[str]] = {}
    for path, difference in found:
        if why := _excuse(Path(name), path, difference, other_generators):
            excused.setdefault(why, []).append(difference.state)
        else:
            differences.append(difference)
    outcome.not_compared += [f"{name} {listed(places)}: not the same, but {why}" for why, places in excused.items()]
    return differences


def _excuse(file: Path, path: tuple[str, ...], difference: Difference, other_generators: set[str]) -> str | None:
    if allowance := allowances.find(file.name, path, one_layout=True):
        return allowance[1]
    values = difference.expected, difference.actual
    # A generator's state is whole numbers, which the weights of a GAN's generator are not.
    are_whole = all(isinstance(value, int | float) and float(value).is_integer() for value in values)
    if are_whole and _words(file.stem, *path) & _OF_A_GENERATOR and other_generators & _generators_like(difference):
        return "that is a generator which these steps did not depend on"
    if difference.index or difference.kind == "shape":  # a tensor may be named `time_embedding`
        return None
    field = _words(*[part for part in path if not part.isdigit()][-1:])
    if field & _OF_THE_CLOCK and not (are_whole and field & {"step", "steps"}):
        return "that is a time"
    if _words(*path, file.stem.rpartition("_")[2]) & _OF_THE_COMMAND or field & _OF_A_RESUME:
        return "that is a record of the command"
    if file.suffix == ".json" and _words(file.stem, *path[:1]) & _OF_A_LOG:
        return "that is a log"
    if None in values and any(isinstance(value, str) for value in values) and field & _OF_A_PATH:
        return "that is a path"
    if all(isinstance(value, str) and not value.startswith("torch.") for value in values):  # a dtype is no text
        return "that is text, such as a path or a date"
    return None


def _generators_like(difference: Difference) -> set[str]:
    """The global generators in whose saved state it could lie."""
    if not difference.index:
        return {journal.PYTHON_GENERATOR, journal.NUMPY_GENERATOR}
    if difference.total == _WORDS_OF_NUMPYS_STATE:
        return {journal.NUMPY_GENERATOR}
    return {journal.CPU_GENERATOR, journal.CUDA_GENERATOR}


def _words(*names: str) -> set[str]:
    return {word.lower() for word in _WORDS.findall(" ".join(names))}
