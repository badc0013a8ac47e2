"""Says in the user's words why the state at the resume is not the state at the save."""

from __future__ import annotations

from collections.abc import Callable

from harness.commands.verify import rates
from harness.commands.verify.recording import Parting, Recording, on_ranks, side_model
from harness.results import Difference
from harness.state import names

_HALF_PRECISION = 2**-8  # bf16 rounds by at most this share of a value


def explain(differences: list[Difference], first: Recording, resumed: Recording) -> Parting:
    """Of several kinds of difference, the one that is likeliest to have brought the others with it comes first."""
    ordered = sorted(differences, key=lambda found: list(_CAUSES).index(_kind(found, first)))
    kind = _kind(ordered[0], first)
    own = [found for found in ordered if _kind(found, first) == kind]
    where = ""
    if first.layout == resumed.layout and first.ranks[0].joined.engine == "PyTorch":  # where each rank has it all
        where = on_ranks({rank for found in own for rank in found.ranks}, len(resumed.ranks))
    cause = f"before step {first.saved_step + 1}{where}, {_CAUSES[kind](own, first, resumed)}"
    return Parting(first.saved_step, cause, ordered, is_about_rates=kind == "schedule")


def _kind(difference: Difference, first: Recording) -> str:
    name, state = difference.param, difference.state
    is_trained = name in first.trained
    if state in (names.FROZEN, names.BUFFER) and side_model(name) not in first.trained_models:
        return "side model"
    if state == names.GROUP or (state in (names.MASTER, names.FROZEN) and difference.kind in ("missing", "extra")):
        return "groups"
    if state in (names.MASTER, names.WORKING):
        return "weights"
    if state in (names.FROZEN, names.BUFFER):
        return state
    if is_trained or name.startswith(names.OPTIMIZER[:-1]):
        return "optimizer"
    if name.startswith(names.LOSS_SCALER[:-1]):
        return "loss scaler"
    if rates.is_of_the_schedule(difference):
        return "schedule"
    return "options" if names.is_group(name) else "other"


def _weights(differences: list[Difference], first: Recording, resumed: Recording) -> str:
    rank = min(differences[0].ranks, default=0) if first.layout == resumed.layout else 0
    loaded, due = resumed.ranks[rank].updates[0].weights, first.ranks[rank].compared[0].weights
    # A warm-up may begin at a rate of 0, and then several steps have the first weights.
    same = [update.step - 1 for update in first.ranks[rank].updates if update.weights == loaded != due]
    has_read = resumed.ranks[rank].start.has_read_the_save
    if all(map(_is_rounded, differences)) and not same:
        return "the weights came back rounded: they were saved or loaded in a lower precision"
    if not has_read and (not same or same[0] == 0):
        return (
            "the script started from scratch: it opened nothing that it had saved. Does it need --resume? "
            f"If {first.saved_files[0]} is no checkpoint, --at picks a later save"
        )
    if same and same[0] == 0:
        return "the weights are those from before step 1: the script read its save, but did not load them"
    if same:
        return (
            f"the weights are those after step {same[0]}, not {first.saved_step}: another checkpoint was loaded, "
            "or the save was written in the background"
        )
    return f"{_some(differences, first, 'the weights')} were not restored"


def _is_rounded(difference: Difference) -> bool:
    expected, actual = difference.expected, difference.actual
    if not isinstance(expected, float) or not isinstance(actual, float):
        return False
    has_few_bits = actual.as_integer_ratio()[0].bit_length() <= 11  # as many as fp16 keeps
    return has_few_bits and abs(actual - expected) <= _HALF_PRECISION * abs(expected)


def _optimizer(differences: list[Difference], first: Recording, _: Recording) -> str:
    if swapped := next((own for own in differences if (own.diagnosis or "").endswith("'s")), None):
        return (
            f"the optimizer's state went to the wrong parameters, as when their order changes: "
            f"{swapped.param}'s {swapped.state} is {swapped.diagnosis}"
        )
    states = ", ".join(sorted({found.state for found in differences}))
    what = _some(differences, first, "the optimizer's state")
    return f"{what} was not restored ({states})"


def _some(differences: list[Difference], first: Recording, what: str) -> str:
    """`what`, narrowed if it concerns only some of the trained parameters."""
    trained = first.trained
    own = list(dict.fromkeys(found.param for found in differences if found.param in trained))
    if 0 < len(own) < len(trained):
        return f"{what} of {len(own)} of the {len(trained)} parameters, such as {own[0]},"
    return what


def _value(difference: Difference) -> str:
    owner = difference.param.strip("<>")
    if difference.kind in ("missing", "extra"):
        return f"{owner}'s {difference.state} is {'missing' if difference.kind == 'missing' else 'new'}"
    return f"{owner}'s {difference.state} is {difference.actual}, where {difference.expected} was due"


def _schedule(differences: list[Difference], *_: Recording) -> str:
    counter = next((found for found in differences if found.state.startswith("last_")), differences[0])
    return f"the scheduler was not restored: {_value(counter)}"


_CAUSES: dict[str, Callable[[list[Difference], Recording, Recording], str]] = {
    "weights": _weights,
    "groups": lambda own, *_: f"the optimizer holds other parameters, or in other groups: see {own[0].param}",
    names.FROZEN: lambda own, *_: f"weights that are not trained, such as {own[0].param}, were not restored",
    "optimizer": _optimizer,
    names.BUFFER: lambda own, *_: f"the model's buffers, such as {own[0].param}, were not restored",
    "side model": lambda own, *_: (
        f"a model that no optimizer trains, as an EMA is, was not restored: {side_model(own[0].param)}"
    ),
    "loss scaler": lambda own, *_: f"the loss scaler was not restored: {_value(own[0])}",
    "schedule": _schedule,
    "options": lambda own, *_: f"an option of the optimizer changed: {_value(own[0])}",
    "other": lambda own, *_: f"not all was restored: {_value(own[0])}",
}
