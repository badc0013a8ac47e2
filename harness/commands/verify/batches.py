"""Compares what the model was given in each step, and says why it parts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

from harness.commands.verify import cures, generators
from harness.commands.verify.recording import CheckOutcome, Parting, Recording, counterparts, on_ranks
from harness.results import Difference

_BATCH = "<batch>"


def compare(first: Recording, resumed: Recording, position: int) -> Parting | None:
    """Each rank's inputs in the compared update at `position`."""
    pairs = counterparts(first, resumed, position)
    ranks = [rank for rank, (due, got) in enumerate(pairs) if due.inputs != got.inputs]
    if not ranks:
        return None
    rank, (due, got) = ranks[0], pairs[ranks[0]]
    same = [own.step for own in first.ranks[rank].updates if got.samples and own.samples == got.samples]
    if got.inputs and len(got.inputs) < len(due.inputs) and due.inputs[-len(got.inputs) :] == got.inputs:
        cause = (
            f"had only the last {len(got.inputs)} of its {len(due.inputs)} passes: the save came in the middle of an "
            "accumulation, and the gradients so far were lost"
        )
    elif same and due.step not in same:
        cause = _out_of_turn("batch", same, due.step, first.saved_step)
    else:
        cause = "got another batch: the data order, or the randomness in the data, was not restored"
        if due.step in same:
            cause = "got its samples, but another input differs, such as noise or a state from the step before"
        if names := [name for name in generators.differing(due, got) if generators.is_used(first.ranks[rank], name)]:
            cause += f"; {generators.cause(first, resumed, rank, names[0], position)}"
    if due.samples != got.samples and len(due.inputs) == len(got.inputs):
        cause += cures.for_the_data_order(resumed)
    digests = [f"digest {' '.join(update.inputs)}" for update in (due, got)]
    difference = Difference(_BATCH, "inputs", expected=digests[0], actual=digests[1], ranks=ranks)
    return Parting(due.step, f"step {due.step}{on_ranks(ranks, len(pairs))} {cause}", [difference])


def is_split_otherwise(first: Recording, resumed: Recording) -> bool:
    """Whether a rank takes the same samples in another number of passes, as after a change of the accumulation."""
    due, got = (run.ranks[0].compared[0] for run in (first, resumed))
    return len(due.inputs) != len(got.inputs) and len(due.samples) == len(got.samples) > 0


def compare_global(first: Recording, resumed: Recording, step: int, outcome: CheckOutcome) -> Parting | None:
    """The samples of all ranks together, in whatever order. `outcome` is told where they cannot be known."""
    history = _samples_by_step(first)
    due, got = history[step], _samples_by_step(resumed)[step]
    if due and set(due) == set(got):
        outcome.elements += len(due)
        return None
    shapes = {
        tuple(shape)
        for run in (first, resumed)
        for rank in run.ranks
        for own in rank.compared
        for shape in own.sample_shapes
    }
    same = [own for own, samples in history.items() if set(samples) == set(got)]
    if not due or not got:
        why_not = "no samples were seen"
    elif len(due) != len(got) and len(set(due)) != len(set(got)):  # TP ranks have the same samples
        if step == first.saved_step + 1 and _begins_again(set(history[1]), set(due), set(got)):
            return _other_samples(resumed, step, "got samples of step 1: the data order started again", due, got)
        why_not = f"it has {len(set(got))} samples, and had {len(set(due))}"
    elif not same and len(shapes) > 1:
        why_not = "its samples differ in shape, as when each batch is padded on its own"
    elif not any(set(got) & set(samples) for samples in history.values()):
        why_not = "none of its samples is one that the uninterrupted run had. They are augmented, or in another order"
    else:
        cause = "got another global batch: the data order depends on the layout, or was not restored"
        if same:
            cause = _out_of_turn("global batch", same, step, first.saved_step)
        return _other_samples(resumed, step, cause, due, got)
    outcome.not_compared.append(f"the global batch: {why_not}")
    return None


def _begins_again(of_step_1: set[str], due: set[str], got: set[str]) -> bool:
    """For a global batch of another size."""
    return (
        bool(of_step_1) and of_step_1.isdisjoint(due) and due.isdisjoint(got) and (got < of_step_1 or of_step_1 < got)
    )


def _other_samples(resumed: Recording, step: int, cause: str, due: list[str], got: list[str]) -> Parting:
    shared = f"{len(set(due) & set(got))} of them"
    difference = Difference(_BATCH, "samples", expected=f"{len(set(due))} samples", actual=shared)
    return Parting(step, f"step {step} {cause}{cures.for_the_data_order(resumed)}", [difference])


def _samples_by_step(run: Recording) -> dict[int, list[str]]:
    samples: dict[int, list[str]] = defaultdict(list)
    for rank in run.ranks:
        for update in rank.updates:
            samples[update.step] += update.samples
    return samples


def _out_of_turn(what: str, same: Collection[int], step: int, saved_step: int) -> str:
    """`same` are the steps of the uninterrupted run that had the batch."""
    if step - saved_step in same:
        return f"got the {what} of step {step - saved_step}: the data order started again"
    nearest = min(same, key=lambda other: abs(other - step))
    if nearest < step:
        return f"got the {what} of step {nearest}: the data went back, and batches are used twice"
    return f"got the {what} of step {nearest}: the data jumped ahead, and batches are left out"
