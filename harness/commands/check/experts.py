"""The config's `expert_parallel`, which a check runs on a small model of the same family."""

from __future__ import annotations

from typing import Any

from harness.commands.check.draft import Draft
from harness.commands.check.models import ModelChoice, family_of
from harness.runner.extras import has_autoep
from harness.scenario.parallelism import AUTOEP_MODELS
from harness.scenario.vocabulary import brief

_SECTION = "expert_parallel"
_PASSED_ON = ("enabled", "autoep_size", "use_grouped_mm", "disable_triton_grouped_mm", "validate_folding_routing")
_ROUTING = (
    "route_norm route_scale routed_scaling_factor score_apply score_func top_k num_expert_groups num_limited_groups "
    "expert_activation"
)
_KERNELS = (
    "async_split_plan combine_impl row_weighting_impl gate_up_impl comm_backend comm_num_sm comm_qp_margin "
    "comm_max_tokens_per_rank skip_recompute_combine"
)
# These leave the parameters and their places as they are. Any other key may not.
_DECIDE_NOTHING = {
    **dict.fromkeys(_ROUTING.split(), "the small model routed its tokens as Transformers does"),
    **dict.fromkeys(_KERNELS.split(), "it tunes GPU kernels, and the run had DeepSpeed's default"),
}
_DEFAULTS = {"expert_tensor_parallel_size": 1, "deferred_dw_flush_period": 1, "deferred_dw_rows_per_expert": 0}
_DEFAULTS |= {"overlap_weight_grad": False}


def model_for(draft: Draft, chosen: ModelChoice | None, frontend: str, has_tp: bool) -> ModelChoice | None:
    """The model to train. Afterwards the draft has the section only if it is going to run."""
    if not draft.get(f"{_SECTION}.enabled"):
        draft.take(_SECTION)
        return chosen
    if obstacle := _obstacle(draft, chosen, frontend, has_tp):
        draft.leave_out(_SECTION, obstacle, decides=True)
        return chosen
    preset = draft.get(f"{_SECTION}.preset_model")
    model = chosen or (preset if preset in AUTOEP_MODELS else AUTOEP_MODELS[0])
    for key, value in list(draft.get(_SECTION).items()):
        dotted = f"{_SECTION}.{key}"
        if key in _PASSED_ON or (key == "preset_model" and value == family_of(model)):
            continue
        del draft.get(_SECTION)[key]  # by itself, since it may have a dot in it
        if value in (None, "auto", _DEFAULTS.get(key)) or key.startswith(("_", "#", "//")):
            continue
        if key in _DECIDE_NOTHING:
            draft.leave_out(dotted, _DECIDE_NOTHING[key], decides=False)
        else:
            draft.leave_out(dotted, f"the run had DeepSpeed's preset for {family_of(model)}", decides=True)
    return model


def note_one_degree(draft: Draft, phases: list[dict[str, Any]]) -> None:
    degrees = {phase.get("ep", 1) for phase in phases}
    if len(degrees) == 1 and degrees != {1}:
        draft.notes.unchecked.append(
            "another EP degree, which --to ep=1 tries. DeepSpeed's own checkpoint must be converted for that"
        )


def fit_schedule(draft: Draft, scheduler: dict[str, Any], first_rate: Any) -> None:
    """DeepSpeed adds groups for the experts, so a scenario's schedule must give all its groups one value."""
    for option, value in scheduler.items():
        is_by_group = isinstance(value, list) and value and option != "milestones"
        if is_by_group or (option == "warmup_max_lr" and value == "auto"):
            scheduler[option] = value[0] if is_by_group else first_rate or 1e-3
            reason = f"with experts, every group ran with {brief(scheduler[option])}"
            draft.leave_out(f"scheduler.params.{option}", reason, decides=False)


def _obstacle(draft: Draft, chosen: ModelChoice | None, frontend: str, has_tp: bool) -> str | None:
    if not has_autoep():
        return "AutoEP needs Transformers 5, and a release of DeepSpeed that has it"
    if chosen and family_of(chosen) not in AUTOEP_MODELS:
        return f"the check runs it only with --model {' or '.join(AUTOEP_MODELS)}"
    if frontend != "deepspeed":
        return "the check runs it only with --frontend deepspeed"
    if has_tp:
        return "the check cannot run it beside tensor parallelism"
    if draft.has_zero_init:
        return "the check cannot run it under zero.Init"
    return None
