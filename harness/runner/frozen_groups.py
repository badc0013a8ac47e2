"""A group whose members are all frozen is left out of the run. DeepSpeed, too, drops an empty group as it starts."""

from __future__ import annotations

from dataclasses import replace

from harness.scenario.cases import Case
from harness.scenario.parameters import declared_parameters, frozen_groups
from harness.scenario.vocabulary import SCHEDULERS


class FrozenGroups:
    """Of a model that is not built in, they are known only once a worker has built it."""

    def __init__(self) -> None:
        self._found: dict[str, list[int]] = {}

    def are_known(self, case: Case) -> bool:
        return self._of(case) is not None

    def note(self, case: Case, groups: list[int]) -> None:
        self._found[_key(case)] = groups

    def leave_out(self, case: Case) -> Case:
        frozen, scenario = self._of(case), case.scenario
        if not frozen:
            return case
        kept = [index for index in range(len(scenario.optimizer)) if index not in frozen]
        scheduler = scenario.scheduler
        if scheduler and scheduler.type in SCHEDULERS:  # a list for a function of the user's may mean anything
            by_group = {
                name: [values[index] for index in kept]
                for name, values in scheduler.options.items()
                if isinstance(values, list) and len(values) == len(scenario.optimizer) and name != "milestones"
            }
            scheduler = scheduler.model_copy(update=by_group)
        changes = {"optimizer": [scenario.optimizer[index] for index in kept], "scheduler": scheduler}
        return replace(case, scenario=scenario.model_copy(update=changes))

    def remarks(self, case: Case) -> list[str]:
        last = len(case.scenario.optimizer) - 1
        return [
            f"the scenario's group {index} has only frozen members, and was left out"
            + ("" if index == last else ": the groups after it are numbered one lower")
            for index in self._of(case) or []
        ]

    def _of(self, case: Case) -> list[int] | None:
        if len(case.scenario.optimizer) == 1:
            return []
        if (parameters := declared_parameters(case.scenario.model)) is not None:
            return frozen_groups(case.scenario, parameters)
        return self._found.get(_key(case))


def _key(case: Case) -> str:
    """All that decides it, so that the same case with other fixes is found too."""
    return repr((case.folder, case.scenario.model, [group.params for group in case.scenario.optimizer]))
