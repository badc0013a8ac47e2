"""What `roundtrip verify` asks of the script's ranks, and what each writes down in answer. Needs no torch."""

from __future__ import annotations

import json
import signal
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

FOLDER_VARIABLE = "ROUNDTRIP_WATCH"
SITE = Path(__file__).parent / "site"
UNWATCHED = "unwatched.txt"  # why some process could not load the hooks
COPIED = "copied"  # the save has been copied, and the ranks may go on
START = "start"  # the moment of the whole state: at the save, or before the first resumed step
CPU_GENERATOR, CUDA_GENERATOR = "CPU generator", "CUDA generator"
PYTHON_GENERATOR, NUMPY_GENERATOR = "Python generator", "NumPy generator"
# A signal that no training stack uses. It makes a rank write down its stack.
STACK_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGUSR2)

TENSOR_FIELDS = {"elements", "digest", "has_nan"}
Digests = dict[str, dict[str, Any]]  # by owner and state: a plain value, or a tensor's `TENSOR_FIELDS`


@dataclass
class WatchPlan:
    out: str
    steps: int
    fixes: list[str]
    at: int = 1  # the first step whose save counts
    saved_step: int | None = None  # in a resumed run
    saved_files: list[str] = field(default_factory=list)

    def write(self, folder: Path) -> None:
        (folder / "plan.json").write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, folder: Path) -> WatchPlan:
        return cls(**json.loads((folder / "plan.json").read_text()))


@dataclass
class Joined:
    """The rank is about to make its first update."""

    rank: int
    ranks: int
    engine: str
    layout: str
    device: str
    versions: dict[str, str]
    fixes: list[str]
    regroups: bool = False  # whether its optimizer's groups depend on the layout, as with experts or a pipeline


@dataclass
class RankStart:
    """The rank's state as it begins the step after `step`."""

    step: int
    state: Digests
    left_out: list[str]
    has_read_the_save: bool
    set_generators: list[str]  # the states that the script has given torch's CPU generator
    have_weights_moved: bool = True  # since before step 1
    has_called_load_state: bool = False  # Accelerate's
    warnings: list[str] = field(default_factory=list)


@dataclass
class Update:
    """One call of one optimizer, with all that led to it. A step has one for each optimizer."""

    step: int
    weights: str  # a fingerprint, from before the update
    rates: list[float]
    generators_before: dict[str, str]
    generators_after: dict[str, str] = field(default_factory=dict)
    inputs: list[str] = field(default_factory=list)  # a digest for each call of a model, empty if it got no tensor
    samples: list[str] = field(default_factory=list)  # a digest for each row of each call's first input
    sample_shapes: list[list[int]] = field(default_factory=list)
    is_training: bool = True
    losses: list[float] = field(default_factory=list)
    gradient_norm: float = 0.0  # only in the compared steps, and only of what DDP has summed over more than two ranks
    gradient_rounding: float = 0.0  # the `eps` of its type
    state: Digests | None = None  # after the update, in the steps that are compared


@dataclass
class Paused:
    """The rank waits until the save has been copied."""

    saved_files: list[str]


@dataclass
class Finished:
    """The rank has taken all the steps that were asked for, and waits to be ended."""


@dataclass
class HookFailure:
    """The hooks cannot do their work."""

    message: str
    detail: str = ""


Event = Joined | RankStart | Update | Paused | Finished | HookFailure
_EVENTS = {kind.__name__: kind for kind in (Joined, RankStart, Update, Paused, Finished, HookFailure)}


def append(folder: Path, pid: int, event: Event) -> None:
    with (folder / f"journal-{pid}.jsonl").open("a") as file:
        file.write(json.dumps([type(event).__name__, vars(event)]) + "\n")


@dataclass
class Journal:
    """All that one process has written so far."""

    path: Path
    joined: Joined | None = None
    start: RankStart | None = None
    updates: list[Update] = field(default_factory=list)
    paused: Paused | None = None
    finished: Finished | None = None
    hook_failure: HookFailure | None = None
    position: int = 0

    def read_on(self) -> bool:
        """Whether there was anything new."""
        with self.path.open("rb") as file:
            file.seek(self.position)
            lines = [line for line in file if line.endswith(b"\n")]
        for line in lines:
            self.position += len(line)
            kind, fields = json.loads(line)
            self._add(_EVENTS[kind](**fields))
        return bool(lines)

    def _add(self, event: Event) -> None:
        match event:
            case Joined():
                self.joined = event
            case RankStart():
                self.start = event
            case Update():
                self.updates.append(event)
            case Paused():
                self.paused = event
            case Finished():
                self.finished = event
            case HookFailure():
                self.hook_failure = event
