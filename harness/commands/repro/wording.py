"""What a script claims, in words."""

from __future__ import annotations

from harness.commands.repro.witness import Mismatch, Stop, Witness
from harness.report.text import counted
from harness.scenario.schema import Phase, Scenario
from harness.state import names

_STATES = {
    names.MASTER: "fp32 weights",
    names.WORKING: "weights",
    names.FROZEN: "frozen weights",
    names.BUFFER: "values",
}
_ORACLES = {
    "saved": "be as at the save",
    "converted": "be the same in the converted checkpoint",
    "uninterrupted": "be as in the run that was not interrupted",
    "plain": "be as in plain PyTorch in one process",
}
_AXES = {
    "replicas": "replicas:",
    "tp": "tensor-parallel size:",
    "ep": "expert-parallel size:",
    "pp": "pipeline stages:",
    "accumulate": "accumulation steps:",
}
_ACTIVITIES = {
    "initialising": "The set-up",
    "loading": "The load",
    "saving": "The save",
    "converting": "The conversion",
}


def claim(scenario: Scenario, witness: Witness) -> str:
    first, *later = (scenario.phases[index] for index in scenario.lineage(witness.phase))
    setting = " ".join([f"Train in {scenario.precision} {_layout(first)}.", *map(_resume, later)])
    if isinstance(witness, Stop):
        return f"{setting} {_activity(witness)} should {'come to an end' if witness.is_hang else 'raise no error'}."
    known = "not exist" if witness.known is None else f"be {witness.known!r}"
    within = f", to within {witness.tolerance * 100:g}%" if witness.tolerance and witness.is_tensor else ""
    return f"{setting} {_moment(scenario, witness)} should {_ORACLES.get(witness.oracle, known)}{within}."


def _layout(phase: Phase) -> str:
    """Without this project's abbreviations, which the engine's maintainers have not seen."""
    sizes = [f"{words} {size}" for axis, words in _AXES.items() if (size := getattr(phase, axis)) > 1]
    details = f" ({', '.join(sizes)})" if sizes else ""
    return f"with {phase.layout.kind} on {counted(phase.ranks, 'rank')}{details}"


def _resume(phase: Phase) -> str:
    if phase.is_deepspeeds and phase.resume == "universal":
        return f"Save, convert with ds_to_universal, and load that {_layout(phase)}."
    return f"Save, and load that {_layout(phase)}."


def expectation(stop: Stop) -> str:
    return f"{_activity(stop).lower()} {'comes to an end' if stop.is_hang else 'raises no error'}"


def _activity(stop: Stop) -> str:
    word = stop.stage.partition(" ")[0]
    return stop.stage.capitalize() if word == "step" else _ACTIVITIES.get(word, "The run")


def _moment(scenario: Scenario, witness: Mismatch) -> str:
    owner = witness.owner.strip("<>")
    if not names.is_parameter(witness.owner) and not names.is_group(witness.owner):
        owner = f"the {owner}"
    subject = f"the {_STATES.get(witness.state, f'`{witness.state}`')} of {owner}"
    if witness.is_scale:
        subject = f"the norm of {subject}"
    if witness.is_change:
        return f"The change that step {witness.step} makes to {subject}"
    if witness.step > scenario.steps_before(witness.phase):
        return f"After step {witness.step}, {subject}"
    return f"{'After the load' if witness.phase else 'Before the first step'}, {subject}"
