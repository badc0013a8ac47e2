"""Builds a check's scenario from a DeepSpeed or an Accelerate config. Nothing here runs it, or imports torch."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from harness.commands.check import experts, features, layouts, muon, numerics, optimizers, schedules
from harness.commands.check.draft import Draft, Notes
from harness.commands.check.layouts import SomeAxes
from harness.commands.check.models import ModelChoice, small_model
from harness.commands.check.reading import read_config
from harness.scenario.cases import Case, load_document
from harness.scenario.raw_config import merged
from harness.scenario.source import Document, KeyPath


@dataclass
class Choices:
    """What a config does not say."""

    start: SomeAxes | None = None
    target: SomeAxes | None = None
    model: ModelChoice | None = None
    optimizer: list[str] | None = None
    precision: str | None = None
    frontend: str | None = None
    constant_rate: bool = False


@dataclass
class Plan:
    config: Path  # the file that was given. The case has the DeepSpeed config, which that may name
    case: Case
    notes: Notes

    def on_portable_kernels(self) -> Plan:
        """With torch's Adam in place of the one that DeepSpeed compiles."""
        torchs = {"optimizer": {"params": {"torch_adam": True}}, "zero_force_ds_cpu_optimizer": False}
        scenario = self.case.scenario.model_copy(update={"deepspeed": merged(self.case.scenario.deepspeed, torchs)})
        return replace(self, case=replace(self.case, scenario=scenario))


def plan_check(config: Path, choices: Choices) -> Plan:
    draft = read_config(config)
    frontend = choices.frontend or "deepspeed"
    if draft.is_accelerates and not choices.frontend:
        frontend = draft.substitute("frontend", None, "trainer", "for a loop of your own, give --frontend accelerate")
    features.check_sections(draft)
    start = choices.start or {}
    has_tp = layouts.has_tp(draft, start, choices.target)
    chosen = experts.model_for(draft, choices.model, frontend, has_tp) or "transformer"
    phases = layouts.phases(draft, start, choices.target)
    experts.note_one_degree(draft, phases)
    has_ep = draft.has("expert_parallel") or any(phase.get("ep", 1) > 1 for phase in phases)
    model = small_model(chosen, phases, with_autoep=has_ep)
    if isinstance(chosen, str):
        draft.substitute("model", None, f"a small {chosen}", "--model sets it")
    names_optimizer = draft.get("optimizer.type") is not None and not choices.optimizer
    groups = optimizers.groups(draft, choices.optimizer, model.matrices)
    scheduler = schedules.scheduler(draft, groups, fills_auto=frontend != "deepspeed")
    if scheduler and (has_ep or model.keys.get("type") == "moe"):
        experts.fit_schedule(draft, scheduler, groups[0].get("lr"))
    has_own_scheduler = scheduler is not None
    scheduler = scheduler or schedules.scripts_scheduler(draft, choices.constant_rate)
    numbers = numerics.precision(draft, choices.precision)
    numbers["clip"] = numerics.clip(draft, model.clip)
    numerics.shrink_buckets(draft, has_zero3=any(phase["zero"] == 3 for phase in phases))
    for_muon = muon.make_way(draft, groups, phases)
    features.leave_out_untried(draft, numbers["precision"], phases)
    features.review_rest(draft)
    if scheduler and scheduler.get("warmup_max_lr") == "auto" and frontend == "deepspeed":
        frontend = draft.substitute("frontend", choices.frontend, "accelerate", 'it fills warmup_max_lr "auto"')
    if scheduler and not has_own_scheduler and frontend == "accelerate":
        schedules.pass_as_a_script_would(draft, names_optimizer, has_muon=bool(for_muon))
    data = {
        "name": config.stem,
        "description": f"What `roundtrip check` made of {config.name}.",
        "model": model.keys,
        "optimizer": groups,
        "scheduler": scheduler,
        "frontend": frontend,
        "phases": phases,
        "deepspeed": draft.rest,
        **numbers,
        **for_muon,
    }
    (case,) = load_document(Document(draft.document.path, data, _lines(draft, data)))
    return Plan(config, replace(case, folder=Path.cwd()), draft.notes)


def _lines(draft: Draft, data: dict[str, Any]) -> dict[KeyPath, int]:
    """So that a mistake in the scenario is shown at the config's line."""
    lines: dict[KeyPath, int] = {("deepspeed", *keys): line for keys, line in draft.document.lines.items()}
    sections: list[tuple[Any, Any]] = [(("optimizer", index), group) for index, group in enumerate(data["optimizer"])]
    for keys, options in [*sections, (("scheduler",), data["scheduler"] or {})]:
        lines[keys] = draft.line(keys[0])
        lines |= {(*keys, option): draft.line(f"{keys[0]}.params.{option}") for option in options}
    return lines | {("phases", 0, "accumulate"): draft.line("gradient_accumulation_steps")}
