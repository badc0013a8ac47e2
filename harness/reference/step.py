"""One step of the engine, set beside that step in plain PyTorch from the engine's own state before it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from harness.bounds.prediction import Prediction, compare_predictions
from harness.errors import HarnessError
from harness.optimizers import family_of
from harness.optimizers.group_step import GroupStep, IncompleteState
from harness.reference import options
from harness.reference.checked import CheckedStep, Sharpness
from harness.reference.gradients import Gradients
from harness.reference.intake import check_intake
from harness.reference.model import Reference
from harness.reference.partitions import check_update
from harness.reference.routes import idle_experts
from harness.reference.semantics import Semantics
from harness.results import Comparison, Difference, Step
from harness.state import allocator, names
from harness.state.compare import key_differences
from harness.state.names import MASTER, WORKING, Key, group_name
from harness.state.records import Moment
from harness.state.snapshot import Snapshot
from harness.workload.optimizers import build_optimizer


class ReferenceStep:
    """Step `number`, counted from 1, as phase `phase`'s engine took it after `applied` steps that were not skipped."""

    def __init__(
        self,
        reference: Reference,
        semantics: Semantics,
        phase: int,
        number: int,
        applied: int,
        before: Snapshot,
        after: Moment,
    ) -> None:
        self.reference, self.scenario, self.semantics = reference, reference.scenario, semantics
        self.phase, self.number, self.applied, self.before, self.after = phase, number, applied, before, after
        self.states = before.by_owner()
        if not applied:  # an optimizer's first state is its own to set up, whatever the engine holds
            for name in filter(names.is_parameter, self.states):
                self.states[name] = {key: value for key, value in self.states[name].items() if key in names.OWN_STATES}
        self.options = [own | self._carried(index) for index, own in enumerate(reference.schedule.options(applied))]

    def check(self, on_progress: Callable[[str], None]) -> CheckedStep:
        if unusable := self.reference.unusable(self.before):
            return CheckedStep(Comparison(differences=unusable))
        try:
            return self._check(on_progress)
        except IncompleteState as error:
            return CheckedStep(Comparison(differences=error.differences))

    def _check(self, on_progress: Callable[[str], None]) -> CheckedStep:
        batches = self.reference.task.micro_batches(self.number, self.scenario.phases[self.phase])
        scale = self.semantics.loss_scale(self.before)
        clip = self.scenario.clip_in(self.phase)
        gradients = Gradients(self.reference.models, self.before, batches, clip, scale, on_progress, self._routes())
        allocator.give_back_freed_memory()
        skipped = self._is_skipped(gradients)
        steps = [] if skipped else self._group_steps(gradients, on_progress)
        intake = check_intake(gradients, self.after, steps, self.semantics.reports_gradient_norm)
        for step in steps:
            check_update(step, self.semantics.partitioning)
        updated = {key: None for step in steps for key in step.predicted}
        bookkeeping = {key: own for key, own in self._bookkeeping(skipped).items() if key not in updated}
        predicted = dict.fromkeys([*bookkeeping, *intake.predicted, *updated])
        # In the order of cause and effect, so that the first difference is the nearest to the fault.
        values = compare_predictions(bookkeeping, self.after.state)
        values.add(intake.forward)
        for step, own_intake in zip(steps, intake.groups, strict=True):
            values.add(own_intake)
            values.add(step.states)
        for key, prediction in self._exact_predictions({name for step in steps for name in step.members}):
            values.add(compare_predictions({key: prediction}, self.after.state))
            predicted[key] = None
        comparison = Comparison(differences=self._conflicts() + self._wrong_keys(predicted, steps))
        for part in (values, *(step.links for step in steps), intake.sums):
            comparison.add(part)
        sharpness = Sharpness(
            intake.scale_bounds,
            {step.index: any(step.shown) for step in steps if step.shown},
            [step.warning for step in steps if step.warning],
            [idle_experts(gradients)] if gradients.routes and not skipped else [],
        )
        return CheckedStep(comparison, self._history(gradients, skipped, comparison), sharpness)

    def _routes(self) -> dict[str, torch.Tensor]:
        routes = {layer: self.after.gradients.get((layer, names.ROUTES)) for layer in self.reference.models.top_k}
        if unseen := [layer for layer, own in routes.items() if own is None]:
            raise HarnessError(f"no rank saw where {unseen[0]} sent its tokens, so no step can be predicted")
        return {layer: own.bool() for layer, own in routes.items()}

    def _is_skipped(self, gradients: Gradients) -> bool:
        if self.number in self.scenario.overflow:
            return True
        engine_skipped = self.semantics.skipped_steps(self.after.state) > self.semantics.skipped_steps(self.before)
        return engine_skipped and self.scenario.precision == "fp16" and gradients.may_overflow()

    def _group_steps(self, gradients: Gradients, on_progress: Callable[[str], None]) -> list[GroupStep]:
        total, done = sum(gradient.numel() for gradient in gradients.exact.gradients.values()), 0

        def on_done(elements: int) -> None:
            nonlocal done
            done += elements
            on_progress(f"the update, {min(done / total, 1):.0%}")

        left_alone = set() if self.semantics.steps_unused_parameters else gradients.exact.unused
        return [
            GroupStep(
                index=index,
                type=group.type,
                members=[name for name in self.reference.groups[index] if name not in left_alone],
                options=self.options[index],
                scheduled=self.reference.schedule.scheduled(index, self.applied),
                build=functools.partial(build_optimizer, self.scenario, group),
                before=self.states,
                forms=self.before.forms,
                after=self.after,
                exact_gradients=gradients.exact.gradients,
                dtype=gradients.dtype,
                per_shard=self.scenario.orthogonalize == "per-shard",
                device=self.reference.device,
                on_done=on_done,
            )
            for index, group in enumerate(self.scenario.optimizer)
        ]

    def _bookkeeping(self, skipped: bool) -> dict[Key, Prediction]:
        values = self.semantics.next_values(self.before, self.after.state, skipped)
        applied = self.applied if skipped else self.applied + 1
        held = self.states if skipped else self.after.state.by_owner()
        groups = [own | self._carried(index) for index, own in enumerate(self.reference.schedule.options(applied))]
        predictions = {key: Prediction(value) for key, value in values.items()}
        return predictions | options.predictions(groups, self.reference.schedule.declared, held)

    def _exact_predictions(self, stepped: set[str]) -> Iterator[tuple[Key, Prediction]]:
        """One at a time: what follows exactly from the new master weights, and what the step leaves alone."""
        after = self.after.state
        for index, members in enumerate(self.reference.groups):
            early = family_of(self.scenario.optimizer[index].type).set_up_early
            for name in members:
                if name in stepped:
                    yield (name, names.GROUP), Prediction(index)
                    if (master := after.get((name, MASTER))) is not None:
                        yield (name, WORKING), Prediction(master.to(self.before.values[name, WORKING].dtype))
                    continue
                for key in ((name, state) for state in early):
                    if key in after.values and key not in self.before.values:
                        yield key, Prediction(torch.zeros_like(after[key]))
        left_alone = {name for members in self.reference.groups for name in members} - stepped
        for key, value in self.before.values.items():
            if key[0] in left_alone or key[1] == names.FROZEN:
                yield key, Prediction(value)

    def _conflicts(self) -> list[Difference]:
        conflicts = [*self.after.state.conflicts, *self.after.gradients.conflicts]
        return [replace(found) for found in conflicts if found.state != names.BUFFER]

    def _wrong_keys(self, predicted: dict[Key, None], steps: list[GroupStep]) -> list[Difference]:
        """The engine's groups hold more options than the scenario names, and its kernels fewer."""
        unused = {(name, state) for step in steps for name in step.members for state in family_of(step.type).unused}
        explained = {name for step in steps if step.is_partitions_step for name in step.members}

        def is_wrong(found: Difference) -> bool:
            if names.is_parameter(found.param):
                return (found.param, found.state) not in unused and found.param not in explained
            never_had = names.is_group(found.param) and (found.param, found.state) not in self.before.values
            return found.kind == "missing" and not never_had

        return list(filter(is_wrong, key_differences(predicted, self.after.gradients.values | self.after.state.values)))

    def _carried(self, index: int) -> dict[str, Any]:
        """Only a user's own optimizer writes to its group. The step before has checked what it wrote."""
        if not self.applied or not family_of(self.scenario.optimizer[index].type).is_users:
            return {}
        schedule = self.reference.schedule
        scheduled = schedule.scheduled(index, self.applied)
        held = {name: value for name, value in self.states.get(group_name(index), {}).items() if name not in scheduled}
        return options.carried(schedule.declared[index], held)

    def _history(self, gradients: Gradients, skipped: bool, comparison: Comparison) -> Step:
        norms = self.after.gradient_norms if self.semantics.reports_gradient_norm else []
        return Step(
            phase=self.phase,
            step=self.number,
            loss=self.after.loss,
            skipped=skipped,
            lr=[self.before.get((group_name(index), "lr"), math.nan) for index in range(len(self.options))],
            reference_lr=[own.get("lr", math.nan) for own in self.options],
            gradient_norm=norms[0] if norms else None,
            reference_gradient_norm=gradients.exact.norm,
            error_to_bound=comparison.worst,
        )
