"""Estimates what a scenario needs, so that one too large for the machine is refused before anything is allocated.

Each figure is a little below the least that has been measured, lest a scenario that fits be refused.
"""

from __future__ import annotations

import math
import os
import shutil
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil

from harness.scenario.layout import Layout
from harness.scenario.models import Mlp
from harness.scenario.parameters import Parameter, declared_parameters, matching
from harness.scenario.problems import Problem
from harness.scenario.schema import Scenario
from harness.scenario.source import KeyPath

_GB = 1e9
_FP32 = 4
_RANK_BYTES = 25e6  # what a rank shares with no other process
_FP64 = 8
_RECORD_BYTES = 16  # for each element: a master weight, two moments and a gradient, beside the working weights
_STATES = {"Adam": 2, "AdamW": 2, "NAdam": 2, "RAdam": 2, "Adamax": 2, "Adadelta": 2, "Adagrad": 1, "RMSprop": 1}
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")  # a container's


@dataclass(frozen=True)
class Limits:
    """How much the ranks write down, and how much of it before they wait for the checks."""

    unchecked_bytes: float = 0.5e9
    digests_from: int = 5_000_000  # elements. A smaller model's values are all written, and no second run is needed
    large_bytes: int | None = None  # from which a tensor has a file of its own, if not the usual size

    keep: dict[int, set[str]] = field(default_factory=dict)  # by step: the parameters whose values stay in any case

    def records_between_checks(self, elements: int, layout: Layout) -> int:
        record = max(1, elements) * (_RECORD_BYTES + _FP32 * layout.dp)
        return max(1, int(self.unchecked_bytes // record))


@dataclass(frozen=True)
class Size:
    trained: int  # elements
    frozen: int = 0
    row_bytes: float = 0  # of one row of the batch
    activation_bytes: float = 0  # what the backward pass keeps of one row, in fp32

    @classmethod
    def of(cls, scenario: Scenario, parameters: list[Parameter]) -> Size:
        frozen = set(matching(scenario.model.frozen, parameters, ("model", "frozen")))
        trained = sum(math.prod(p.shape) for p in parameters if p.trainable and p not in frozen)
        return cls(trained, sum(math.prod(p.shape) for p in parameters) - trained)


@dataclass(frozen=True)
class Machine:
    memory: int
    disk: int
    hosts_all_ranks: bool = True

    @classmethod
    def here(cls, work: Path | None = None, hosts_all_ranks: bool = True) -> Machine:
        limits = [Path(name).read_text().strip() for name in _MEMORY_LIMITS if Path(name).is_file()]
        memory = min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])
        folder = (work or Path(tempfile.gettempdir())).absolute()
        existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))  # noqa: PTH110  (never raises)
        return cls(memory + psutil.swap_memory().total, shutil.disk_usage(existing).free, hosts_all_ranks)


def declared_size(scenario: Scenario) -> Size:
    """As much as is known without torch: a built-in model's parameters, and that a row holds at least one number."""
    parameters = declared_parameters(scenario.model)
    size = Size(0) if parameters is None else Size.of(scenario, parameters)
    if isinstance(scenario.model, Mlp):
        return replace(size, row_bytes=_FP32 * (scenario.model.sizes[0] + scenario.model.sizes[-1]))
    return replace(size, row_bytes=_FP32)


def require_room(scenario: Scenario, size: Size, machine: Machine) -> None:
    """Raises a `Problem` at the key that costs the most."""
    needs = _memory_of_ranks(scenario, size, machine)
    for keys, amount in _memory_of_checks(scenario, size).items():  # the ranks wait for them
        needs[keys] += amount
    widest = max(phase.ranks for phase in scenario.phases)
    run = f"{scenario.rows:,} rows and {widest:,} rank{'s' if widest > 1 else ''}"
    if elements := size.trained + size.frozen:
        run = f"{elements:,} parameters, {run}"
    if _total(needs) > machine.memory:
        ranks_fit = _total(_memory_of_ranks(scenario, size, machine)) <= machine.memory
        remedy = "; 'checks' without reference needs less" if ranks_fit else ""
        raise Problem(
            max(needs, key=needs.__getitem__),
            f"with {run} this needs at least {_total(needs) / _GB:,.1f} GB of memory, "
            f"and this machine has {machine.memory / _GB:,.1f} GB{remedy}",
        )
    if (disk := _disk(scenario, size)) > machine.disk:
        raise Problem(
            ("model",),
            f"with {run} this needs at least {disk / _GB:,.1f} GB of disk, and the working folder has "
            f"{machine.disk / _GB:,.1f} GB free; --work names another",
        )


def _total(needs: dict[KeyPath, float]) -> float:
    return sum(needs.values())


def _memory_of_ranks(scenario: Scenario, size: Size, machine: Machine) -> dict[KeyPath, float]:
    """Each rank builds the whole model, unless zero.Init splits it, and makes the whole batch."""
    index, phase = max(enumerate(scenario.phases), key=lambda entry: entry[1].ranks)
    ranks = phase.ranks if machine.hosts_all_ranks else 1
    models = ranks / phase.ranks if phase.zero_init else ranks
    return {
        ("model",): models * _working_bytes(scenario, size) + ranks / phase.ranks * _optimizer_bytes(scenario, size),
        ("batch",): ranks * scenario.rows * size.row_bytes,
        ("phases", index, "dp"): ranks * _RANK_BYTES,
    }


def _memory_of_checks(scenario: Scenario, size: Size) -> dict[KeyPath, float]:
    """The reference holds the weights and their gradients in fp64. The exact checks hold one parameter."""
    if "reference" not in scenario.checks:
        return {}
    at_once = max(scenario.rows // (phase.dp * phase.accumulate) for phase in scenario.phases)
    return {
        ("model",): _FP64 * (2 * size.trained + size.frozen),
        ("batch",): scenario.rows * size.row_bytes + at_once * 2 * size.activation_bytes,  # in fp64
    }


def _disk(scenario: Scenario, size: Size) -> float:
    """The reference needs the states before and after a step. A save adds its checkpoint."""
    states = 2 if "reference" in scenario.checks else 0
    if len(scenario.phases) > 1:
        states += 1
    return states * _optimizer_bytes(scenario, size)


def _working_bytes(scenario: Scenario, size: Size) -> float:
    return (_FP32 if scenario.precision == "fp32" else _FP32 / 2) * (size.trained + size.frozen)


def _optimizer_bytes(scenario: Scenario, size: Size) -> float:
    """The states, and one more for the master weights or, in fp32, the gradients."""
    return _FP32 * size.trained * (1 + min(_STATES.get(group.type, 0) for group in scenario.optimizer))
