"""The kinds of scenario that can be drawn."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from hypothesis import strategies as st

from harness.errors import InputError, ScenarioError
from harness.scenario.cases import case_of
from harness.scenario.vocabulary import unknown
from harness.strategies.drawing import choice
from harness.strategies.engines import engine_scenarios
from harness.strategies.parallel import expert_scenarios, pipeline_scenarios
from harness.strategies.whole import zero_scenarios

Scenarios = st.SearchStrategy[dict[str, Any]]


class Kind(NamedTuple):
    scenarios: Callable[[str, int], Scenarios]  # of a precision, and of the most ranks
    precisions: tuple[str, ...]
    fewest_ranks: int = 1


def _those_that_load(scenarios: Callable[[str, int], Scenarios]) -> Callable[[str, int], Scenarios]:
    """Some rules span too many keys to be kept by construction, such as that no stage may be wholly frozen."""
    return lambda precision, max_ranks: scenarios(precision, max_ranks).filter(is_valid)


def is_valid(scenario: dict[str, Any]) -> bool:
    try:
        case_of(scenario)
    except ScenarioError:
        return False
    return True


KINDS = {
    "zero": Kind(zero_scenarios, ("fp32", "bf16", "fp16")),
    "experts": Kind(_those_that_load(expert_scenarios), ("fp32", "bf16", "fp16")),
    "pipelines": Kind(_those_that_load(pipeline_scenarios), ("fp32", "bf16"), fewest_ranks=2),
    "engines": Kind(_those_that_load(engine_scenarios), ("fp32", "bf16")),
}


def scenarios_of(name: str, precision: str | None, max_ranks: int) -> Scenarios:
    if not (kind := KINDS.get(name)):
        raise InputError(unknown("kind", name, KINDS))
    if precision and precision not in kind.precisions:
        raise InputError(f"scenarios of the kind {name} run in {' or '.join(kind.precisions)}, not in {precision}")
    if max_ranks < kind.fewest_ranks:
        fewest = "a rank" if kind.fewest_ranks == 1 else f"{kind.fewest_ranks} ranks"
        raise InputError(f"scenarios of the kind {name} need {fewest}, and the most is {max_ranks}")
    if precision:
        return kind.scenarios(precision, max_ranks)
    return choice(kind.precisions).flatmap(lambda drawn: kind.scenarios(drawn, max_ranks))
