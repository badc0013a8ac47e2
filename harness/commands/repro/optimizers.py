"""The source for a scenario's optimizer, its groups and its scheduler."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from harness.commands.repro.facts import Facts
from harness.commands.repro.source import call, keywords, literal
from harness.optimizers.families.muon import MUON
from harness.scenario import parallelism
from harness.scenario.schema import Scenario

_BY_SHAPE = {"matrices": "p.dim() >= 2", "vectors": "p.dim() < 2"}
_OPPOSITES = {"p.dim() >= 2": "p.dim() < 2", "p.dim() < 2": "p.dim() >= 2"}


class Optimizers:
    """In what it gives, `model` and `optimizer` are variables, and conditions are on a parameter `p` and its `name`."""

    def __init__(self, scenario: Scenario, facts: Facts, named: Callable[[str], str]) -> None:
        self.scenario, self.facts, self.named = scenario, facts, named
        self.is_in_config = bool(facts.configs) and all("optimizer" in config for config in facts.configs)
        trained = {name for members in facts.members for name in members}
        self.frozen = [parameter.name for parameter in facts.parameters if parameter.name not in trained]
        self._variables = [f"group_{index}" for index in range(len(scenario.optimizer))]

    def arguments(self) -> list[str]:
        """Of `deepspeed.initialize`."""
        if self.is_in_config:
            arguments = [f"model_parameters={self.for_the_config}"]
        elif parallelism.uses_autoep(self.scenario):  # which replaces the experts' parameters first
            arguments = ["optimizer=lambda _: build_optimizer(model)"]
        else:
            arguments = ["optimizer=build_optimizer(model)"]
        spec = self.scenario.scheduler
        return [*arguments, "lr_scheduler=build_scheduler"] if spec and not spec.is_deepspeeds else arguments

    @property
    def for_the_config(self) -> str:
        """What goes with the config's optimizer section. Muon's sorts the parameters itself."""
        has_own_groups = "muon_lr" in self.facts.configs[0]["optimizer"]["params"]
        return self._trained if has_own_groups or len(self.facts.members) == 1 else "groups(model)"

    def for_the_engine(self) -> str:
        if not parallelism.has_experts(self.scenario):
            return self._of_groups("MuonWithAuxAdam")
        return self._of_groups(
            "MuonWithAuxAdam", "split_params_into_different_moe_groups_for_optimizer(list(groups(model)))"
        )

    def plain(self) -> str:
        """With no engine, and none of its classes."""
        return self._of_groups("SingleDeviceMuonWithAuxAdam")

    def members(self) -> list[tuple[str, str]]:
        """Each group's variable, and what it holds of the mapping `trained`. The first group that matches wins."""
        found = []
        earlier: list[str] = []
        for index, group in sorted(enumerate(self.scenario.optimizer), key=lambda entry: entry[1].params is None):
            conditions = [f"not ({' or '.join(earlier)})"] if earlier else []
            if len(earlier) == 1:
                conditions = [_OPPOSITES.get(earlier[0], conditions[0])]
            if group.params is not None:
                earlier.append(self._matches(group.params, self.facts.members[index]))
                conditions.append(f"({earlier[-1]})" if conditions else earlier[-1])
            only = f" if {' and '.join(conditions)}" if conditions else ""
            found.append((self._variables[index], f"[p for name, p in trained{only}]"))
        return found

    def groups(self) -> list[tuple[str, dict[str, Any]]]:
        """Each group's variable and options."""
        groups = []
        for index, (group, options) in enumerate(zip(self.scenario.optimizer, self.facts.options, strict=True)):
            if parallelism.has_experts(self.scenario):
                options = options | {"name": f"group{index}"}  # by which DeepSpeed splits them
            if self.scenario.uses(MUON):
                options = options | {"use_muon": group.type == MUON}
            groups.append((self._variables[index], options))
        return groups

    @property
    def with_muon(self) -> str:
        pairs = zip(self._variables, self.scenario.optimizer, strict=True)
        return " + ".join(variable for variable, group in pairs if group.type == MUON)

    @property
    def is_frozen(self) -> str:
        return self._matches(self.scenario.model.frozen, self.frozen)

    def scheduler(self) -> str:
        spec = self.scenario.scheduler
        assert spec
        if not spec.is_imported:
            module = "deepspeed.runtime.lr_schedules" if spec.is_deepspeeds else "torch.optim.lr_scheduler"
            return call(f"{module}.{spec.type}", "optimizer", **spec.options)
        arguments = ["optimizer=optimizer" if spec.type.startswith("transformers") else "optimizer"]
        for name, argument in zip(spec.options, keywords(spec.options), strict=True):
            is_length = name.startswith("num_") and name.endswith("_steps")
            # As in Transformers' own scripts.
            arguments.append(f"{argument} * ticks" if is_length and self.scenario.prepares_scheduler else argument)
        return call(self.named(spec.type), *arguments)

    @property
    def _trained(self) -> str:
        return "(p for p in model.parameters() if p.requires_grad)" if self.frozen else "model.parameters()"

    def _of_groups(self, muons_class: str, groups: str | None = None) -> str:
        if self.scenario.uses(MUON):
            return call(muons_class, groups or "list(groups(model))")
        kind, options = self.scenario.optimizer[0].type, self.facts.options
        kind = self.named(kind) if ":" in kind else f"torch.optim.{kind}"
        if len(options) == 1 and not groups:
            return call(kind, self._trained, **options[0])
        return call(
            kind, groups or "list(groups(model))", **{key: options[0][key] for key in options[0].keys() & {"lr"}}
        )

    def _matches(self, globs: list[str], names: list[str]) -> str:
        """By the globs themselves, where they mean in the script what they mean in the scenario."""
        has_aliases = any(parameter.aliases or parameter.earlier_names for parameter in self.facts.parameters)
        is_by_name = any(glob.lower() not in _BY_SHAPE for glob in globs)
        if not globs or (is_by_name and has_aliases) or any(phase.zero_init for phase in self.scenario.phases):
            return self._by_name(names)
        return " or ".join(_BY_SHAPE.get(glob.lower(), f"fnmatchcase(name, {literal(glob)})") for glob in globs)

    def _by_name(self, names: list[str]) -> str:
        """Whole layers go by their prefixes, which is far shorter."""
        prefixes = tuple(dict.fromkeys(f"{name.partition('.')[0]}." for name in names))
        inside = {parameter.name for parameter in self.facts.parameters if parameter.name.startswith(prefixes)}
        return (
            f"name.startswith({literal(prefixes)})" if names and inside == set(names) else f"name in {literal(names)}"
        )
