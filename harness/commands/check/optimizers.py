"""The optimizer groups of a check: the config's, or those that a script would pass."""

from __future__ import annotations

from typing import Any

from harness.commands.check import muon
from harness.commands.check.draft import Draft
from harness.scenario.settings import offloads_optimizer
from harness.scenario.vocabulary import ADAMS, OPTIMIZERS, brief, canonical, suggestion, unknown

Groups = list[dict[str, Any]]

_ADAM_OPTIONS = ("lr", "betas", "eps", "weight_decay")
_AUTO = {"lr": 1e-3, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0.01, "momentum": 0.9} | muon.AUTO
_SUPPLIED = {muon.NAME: muon.USUAL_OPTIONS, "SGD": {"lr": 1e-2, "momentum": 0.9}}
_KEEP_NO_STATE = ("bias_correction", "foreach", "set_grad_none", "maximize", "eps_inside_sqrt", *muon.UNTRIED_OPTIONS)
# Of DeepSpeed's own Lion and Lamb, the options that a scenario lacks, with their defaults.
_UNTRIED = {
    "Lion": {"set_grad_none": True, "fp32_optimizer_states": True},
    "Lamb": {"eps_inside_sqrt": False, "amsgrad": False},
}
_NO_REFERENCE = ("OneBitAdam", "OneBitLamb", "ZeroOneAdam", "MuAdam", "MuAdamW", "MuSGD")


def parse_optimizer(text: str) -> list[str]:
    """`adamw`, or `muon+adamw`: one for the matrices and one for the rest. Raises ValueError."""
    names = []
    for word in text.split("+"):
        if not (name := word.strip() if ":" in word else canonical(word, OPTIMIZERS)):
            raise ValueError(unknown("optimizer", word, [known.lower() for known in OPTIMIZERS]))
        names.append(name)
    if len(names) > 2 or muon.NAME in names[1:]:
        raise ValueError("name one optimizer, or one for the matrices and one for the rest, as in muon+adamw")
    return [muon.NAME, "AdamW"] if names == [muon.NAME] else names


def groups(draft: Draft, chosen: list[str] | None, matrices: str | list[str]) -> Groups:
    """`matrices` selects the model's hidden matrices."""
    name, torch_adam = draft.get("optimizer.type"), draft.take("optimizer.params.torch_adam")
    is_offloaded = offloads_optimizer(draft.rest)
    if torch_adam is None:
        # Under offload, Accelerate and Trainer swap a script's Adam for DeepSpeed's.
        torch_adam = name is None and not (is_offloaded and draft.get("zero_force_ds_cpu_optimizer", True))
    if chosen:
        found = _supplied(chosen, matrices)
        draft.substitute("optimizer", name or None, _described(found), "set by --optimizer")
    elif name is None:
        if draft.get("optimizer"):
            raise draft.error("optimizer", "the key 'type' is required")
        found = [
            {"params": "matrices", "type": "AdamW", "lr": 1e-3, "weight_decay": 0.01},
            {"type": "AdamW", "lr": 1e-3, "weight_decay": 0.0},
        ]
        draft.substitute("optimizer", None, _described(found), "two groups, as Trainer makes; --optimizer sets it")
    else:
        found = _configured(draft, name, matrices, bool(torch_adam))
    draft.take("optimizer")
    _choose_kernels(draft, found, bool(torch_adam), is_offloaded, is_configured=not chosen)
    return found


def _supplied(names: list[str], matrices: str | list[str]) -> Groups:
    found: Groups = [{"type": name, **_SUPPLIED.get(name, {"lr": 1e-3})} for name in names]
    return [{"params": matrices} | found[0], found[1]] if len(found) == 2 else found


def _described(found: Groups) -> str:
    return " + ".join(
        f"{group['type']}({', '.join(f'{k}={v}' for k, v in group.items() if k not in ('type', 'params'))})"
        for group in found
    )


def _configured(draft: Draft, given: Any, matrices: str | list[str], torch_adam: bool) -> Groups:
    if canonical(str(given), _NO_REFERENCE):
        raise draft.error(
            "optimizer.type",
            f"there is no reference for DeepSpeed's {given}, so its steps cannot be judged. To check the rest of the "
            "config, name another with --optimizer; module:Class names one of your own",
        )
    if not (name := canonical(str(given), OPTIMIZERS)):
        raise draft.error("optimizer.type", f"unknown optimizer {brief(given)}; {suggestion(given, OPTIMIZERS)}")
    options = dict(draft.get("optimizer.params", {}))
    if "max_grad_norm" in options:
        raise draft.error("optimizer.params.max_grad_norm", "DeepSpeed rejects it here; set gradient_clipping")
    for option in [option for option in options if options[option] == "auto" and option in _AUTO]:
        options[option] = draft.substitute(f"optimizer.params.{option}", "auto", _AUTO[option], "a usual value")
    if name not in (muon.NAME, *ADAMS):
        defaults = _UNTRIED.get(name, {})
        _leave_out(draft, name, {option: options.pop(option) for option in defaults if option in options}, defaults)
        return [options | {"type": name}]
    is_decoupled = options.pop("adam_w_mode", True) or name == "AdamW"
    if name == "Adam" and is_decoupled and options.get("weight_decay"):
        draft.warn('DeepSpeed runs type "Adam" as AdamW, with decoupled weight decay, unless adam_w_mode is false.')
    # DeepSpeed's kernels default to no weight decay, and torch's AdamW does not.
    decay = {} if torch_adam else {"weight_decay": 0.0}
    adam = {"type": "AdamW" if is_decoupled else "Adam"} | decay | _pick(options, _ADAM_OPTIONS)
    found, used = [adam], [*_ADAM_OPTIONS]
    if name == muon.NAME:
        found, used = muon.groups(options, matrices, adam), [*used, *muon.CONFIG_OPTIONS]
    defaults = {"bias_correction": True, "fp32_optimizer_states": True, "amsgrad": False} | muon.UNTRIED_OPTIONS
    _leave_out(draft, name, {option: value for option, value in options.items() if option not in used}, defaults)
    return found


def _leave_out(draft: Draft, name: str, options: dict[str, Any], defaults: dict[str, Any]) -> None:
    for option, value in options.items():
        if option not in defaults or value != defaults[option]:
            draft.leave_out(
                f"optimizer.params.{option}", f"{name} ran without it", decides=option not in _KEEP_NO_STATE
            )


def _pick(options: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: options[name] for name in names if name in options}


def _choose_kernels(draft: Draft, found: Groups, torch_adam: bool, is_offloaded: bool, is_configured: bool) -> None:
    """DeepSpeed's Adam keeps its step count in another form than torch's, so the two meet different defects."""
    types = {group["type"] for group in found} - {muon.NAME}
    if types == {"Lion"} and is_configured:  # ZeRO knows DeepSpeed's Lion, with offload too
        return
    is_adam = len(types) == 1 and types <= set(ADAMS)
    if is_adam:
        draft.put("optimizer.params.torch_adam", torch_adam)
    elif draft.get("zero_allow_untested_optimizer") is not True:
        given = draft.take("zero_allow_untested_optimizer")
        draft.substitute("zero_allow_untested_optimizer", given, True, "ZeRO refuses most optimizers without it")
    if is_offloaded and (torch_adam or not is_adam) and draft.get("zero_force_ds_cpu_optimizer") is not False:
        given = draft.take("zero_force_ds_cpu_optimizer")
        draft.substitute("zero_force_ds_cpu_optimizer", given, False, "torch's optimizer steps under offload")
    if is_offloaded and "Adagrad" in types:
        reason = "torch's Adagrad ran in place of the one that DeepSpeed compiles for offload"
        draft.leave_out("optimizer.type", reason, decides=is_configured)
