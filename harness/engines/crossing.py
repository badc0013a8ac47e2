"""Compares two states of which one is DeepSpeed's and the other torch's, or a DCP folder's.

All that has a meaning on both sides must be equal. The rest is set aside, and named as not compared.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from harness.checks.evidence import ACROSS_ENGINES
from harness.deepspeed_names import is_setting
from harness.optimizers import family_of
from harness.reference.semantics import Semantics
from harness.results import Comparison
from harness.scenario.schema import Group, Scenario
from harness.state import names
from harness.state.compare import compare_snapshots
from harness.state.large import digest_of, is_tensor
from harness.state.names import Key
from harness.state.snapshot import Snapshot
from harness.state.values import leaves

ONE_ENGINE = "only one of the two engines has it"
_RATES = ("lr", "initial_lr")
KERNEL = "it chooses a kernel, and each engine has its own"


class AcrossEngines:
    """The semantics of a phase that resumes the other engine's save. They are its own engine's, but for comparing."""

    def __init__(self, own: Semantics, scenario: Scenario) -> None:
        self.own, self.scenario = own, scenario

    def __getattr__(self, name: str) -> Any:
        if name == "own":  # while it is being unpickled
            raise AttributeError(name)
        return getattr(self.own, name)

    def compare_states(self, expected: Snapshot, actual: Snapshot, initial: Snapshot | None = None) -> Comparison:
        aside = _without_meaning(self.scenario.optimizer, expected, actual)
        return compare_the_rest(expected, actual, aside, functools.partial(self.own.compare_states, initial=initial))

    def is_same_at_any_layout(self, key: Key) -> bool:
        return key[0] != names.LOSS_SCALER and self.own.is_same_at_any_layout(key)


def compare_with_files(scenario: Scenario, crosses: bool, saved: Snapshot, read: Snapshot) -> Comparison:
    """`read` is a DCP folder, or was made from one. `crosses` says that it was converted for the other engine."""
    read = _labelled_like(saved, read)
    aside = _without_meaning(scenario.optimizer, saved, read) if crosses else {}
    # What a reader or the converter fills in. `restore` names it, if an engine takes it.
    added = [key for key in read.values if key not in saved.values]
    aside |= {key: "" for key in added if is_deepspeeds_own(key) or (names.is_group(key[0]) and key in aside)}
    # DCP stores no mapping that is empty, such as those in which LambdaLR keeps its functions' attributes.
    scheduler = {key: value for key, value in saved.values.items() if key[0] == names.SCHEDULER}
    aside |= {key: "" for key, value in scheduler.items() if not list(leaves(value))}
    return compare_the_rest(saved, read, aside, compare_snapshots)


def compare_the_rest(
    expected: Snapshot, actual: Snapshot, aside: dict[Key, str], compare: Callable[[Snapshot, Snapshot], Comparison]
) -> Comparison:
    """`aside` has the reason for each key, or none for one that holds nothing of the run."""

    def rest(state: Snapshot) -> Snapshot:
        return replace(state, values={key: value for key, value in state.values.items() if key not in aside})

    comparison = compare(rest(expected), rest(actual))
    for reason in filter(None, dict.fromkeys(aside.values())):
        listed = sorted({_in_words(key, reason) for key, own in aside.items() if own == reason})
        comparison.not_compared.append(f"{', '.join(listed)}{ACROSS_ENGINES}{reason}")
    return comparison


def _in_words(key: Key, reason: str) -> str:
    """Another group's option of that name may well be compared."""
    return f"{key[0].strip('<>')}'s {key[1]}" if names.is_group(key[0]) and reason == ONE_ENGINE else key[1]


def _without_meaning(groups: list[Group], one: Snapshot, other: Snapshot) -> dict[Key, str]:
    aside = {}
    for key in (*one.values, *other.values):
        if names.is_group(key[0]) and key[1] in names.KERNEL_CHOICES:
            aside[key] = KERNEL
        elif (key not in one.values or key not in other.values) and _may_be_one_sided(groups, key, one):
            aside[key] = ONE_ENGINE
    return aside


def _may_be_one_sided(groups: list[Group], key: Key, state: Snapshot) -> bool:
    owner, name = key
    if names.is_group(owner):
        index = names.group_index(owner)
        return name not in (*_RATES, *(groups[index].options if index is not None and index < len(groups) else ()))
    if not names.is_parameter(owner):
        return is_deepspeeds_own(key)
    number = state.values.get((owner, names.GROUP))  # None where only the kinds of state are compared
    own = groups if number is None else groups[number : number + 1]
    return any(name in family_of(group.type).unused for group in own)


def is_deepspeeds_own(key: Key) -> bool:
    """A script on torch's engines counts its steps, if that, and has no loss scaler."""
    return key[0] in (names.ENGINE, names.LOSS_SCALER) or is_setting(key)


def _labelled_like(saved: Snapshot, read: Snapshot) -> Snapshot:
    """A DCP folder does not say whether a tensor in no group is frozen, a buffer, or a tied weight's second name."""
    weights = [
        value for (_, state), value in saved.values.items() if state in (names.MASTER, names.FROZEN, names.BUFFER)
    ]
    values, digests = {}, None
    for (name, state), value in read.values.items():
        if state not in (names.FROZEN, names.BUFFER):
            values[name, state] = value
        elif label := next((own for own in (names.FROZEN, names.BUFFER) if (name, own) in saved.values), None):
            values[name, label] = value
        else:
            digests = digests or {digest_of(weight) for weight in weights if is_tensor(weight)}
            if not (is_tensor(value) and digest_of(value) in digests):
                values[name, state] = value
    return replace(read, values=values)
