"""What a check knows of Muon: DeepSpeed's config names one optimizer for it, and the engine makes two groups."""

from __future__ import annotations

from typing import Any

from harness.commands.check.draft import Draft
from harness.optimizers.families.muon import MUON
from harness.scenario.vocabulary import OPTIMIZERS

NAME = MUON
USUAL_OPTIONS = {"lr": 0.02}
AUTO = {"muon_lr": 0.02, "adam_lr": 1e-3}
CONFIG_OPTIONS = (*OPTIMIZERS[MUON], "muon_lr", "adam_lr")
# Options that a check does not try, with their defaults. None of them keeps any state.
UNTRIED_OPTIONS = {"per_head_muon": False}


def groups(options: dict[str, Any], matrices: str | list[str], adam: dict[str, Any]) -> list[dict[str, Any]]:
    """Muon for the matrices, and `adam` for the rest."""
    muon = {"params": matrices, "type": MUON} | {name: options[name] for name in OPTIMIZERS[MUON] if name in options}
    for group, rate in ((muon, "muon_lr"), (adam, "adam_lr")):
        if options.get(rate) is not None:
            group["lr"] = options[rate]
    return [muon, adam]


def make_way(draft: Draft, found: list[dict[str, Any]], phases: list[dict[str, Any]]) -> dict[str, Any]:
    """If one of the groups is Muon's, fits the phases to it and returns the scenario keys that it needs."""
    if not any(group["type"] == MUON for group in found):
        return {}
    key = "zero_optimization.reduce_scatter"
    if draft.get(key) is not False and (at_zero3 := [phase for phase in phases if phase["zero"] == 3]):
        draft.warn("DeepSpeed refuses Muon at ZeRO-3 unless reduce_scatter is false. Set that in the config.")
        draft.substitute(key, draft.get(key), "false at ZeRO-3", "Muon needs it")
        for phase in at_zero3:
            phase["deepspeed"] = {"zero_optimization": {"reduce_scatter": False}}
    return {"kernels": "native"}  # Newton-Schulz in the half precision of a GPU; the config chooses the Adam
