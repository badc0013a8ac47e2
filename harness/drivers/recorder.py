"""Writes down those of a rank's moments that the checks need, and now and then waits for the checks to catch up."""

from __future__ import annotations

import functools
import math
import sys
import time
from collections.abc import Callable, Container, Iterable

from harness.checks.plan import PhasePlan
from harness.engines.engine import Engine
from harness.scenario.capacity import Limits
from harness.scenario.paths import PhasePaths, spent_folder
from harness.stages import stage, wait_for_the_checks
from harness.state.names import BUILT, FROZEN, WORKING, MomentName
from harness.state.pieces import Piece
from harness.state.records import Call, RankRecord, RecordWriter
from harness.workload.tasks import DTYPES

_POLL = 0.01
_LONGEST_REMOVAL = 30.0  # seconds. Another node may go on seeing a folder that is gone


class Recorder:
    """Every rank has the same model and limits, and so all wait at the same point."""

    def __init__(self, engine: Engine, plan: PhasePlan, paths: PhasePaths, rank: int, limits: Limits) -> None:
        self.engine, self.plan, self.keep = engine, plan, limits.keep
        self.dtype, layout = DTYPES[paths.scenario.precision], paths.scenario.phases[paths.phase].layout
        self.writer = RecordWriter(paths.folder, rank, limits.large_bytes)
        self.between_checks = limits.records_between_checks(engine.elements, layout)
        self.uses_digests = engine.elements >= limits.digests_from and layout.tp == layout.ep == layout.pp == 1
        if 1 < layout.replicas < layout.dp:
            self.uses_digests = False  # which cannot tell two copies of a stretch from two stretches
        self.shares_weights = self.uses_digests and layout.zero in (1, 2)
        self._moments = set(plan.moments)
        self._unchecked = 0
        self._spent, self._may_be_removing = spent_folder(paths.work), False
        self._step = plan.start + 1  # that is being taken

    def write_new_model(self) -> None:
        if BUILT in self._moments:
            with stage("capturing", "harness"):
                self.writer.finish(
                    BUILT, self.engine.pieces_of_new_model(), functools.partial(self._is_digest_enough, BUILT)
                )

    def watch(self) -> None:
        with stage("capturing", "harness"):
            self.engine.watch(self._add_gradients, self._add_call)

    def add_loss(self, loss: float) -> None:
        self.writer.pending.loss += loss

    def write(self, moment: MomentName) -> None:
        if isinstance(moment, int):
            self._step = moment + 1
        if moment not in self._moments:
            self.writer.pending = RankRecord()
            return
        with stage("capturing", "harness"):
            self._wait_for_room()
            self.writer.pending.gradient_norm = self.engine.gradient_norm()
            pieces = self.engine.pieces()
            if self.shares_weights and self._starts_a_step(moment):
                pieces = self.writer.sharing_weights(pieces, lambda name: name not in self._kept_at(moment))
            self.writer.finish(moment, pieces, functools.partial(self._is_digest_enough, moment))
        self._unchecked += 1
        if self._unchecked == self.between_checks:
            wait_for_the_checks()
            self._unchecked, self._may_be_removing = 0, True

    def write_aside(self, moment: str, pieces: Callable[[], list[Piece]]) -> None:
        """For what is no state. It is small, so it gets no files of its own and the checks are not waited for."""
        if moment in self._moments:
            with stage("capturing", "harness"):
                RecordWriter(self.writer.folder, self.writer.rank, sys.maxsize).finish(moment, pieces())

    def _wait_for_room(self) -> None:
        """The runner removes checked records while the ranks step. New ones must not pile up beside them."""
        deadline = time.monotonic() + _LONGEST_REMOVAL
        while self._may_be_removing and self._spent.exists() and time.monotonic() < deadline:
            time.sleep(_POLL)
        self._may_be_removing = False

    def _is_digest_enough(self, moment: MomentName, piece: Piece) -> bool:
        state = piece.key[1]
        if not self.uses_digests or piece.key[0] in self._kept_at(moment):
            return False
        if moment == BUILT:
            return piece.value.dtype == self.dtype  # else the engine will round it
        # For a comparison bit for bit, a digest will do. Only the reference needs values.
        starts_a_step = self._starts_a_step(moment)
        if state not in (WORKING, FROZEN):
            return not (starts_a_step or moment in self.plan.predicted)
        is_replica = piece.region.rank > 0 and piece.region.count == math.prod(piece.shape or ())
        return is_replica or not starts_a_step

    def _starts_a_step(self, moment: MomentName) -> bool:
        return isinstance(moment, int) and moment + 1 in self.plan.predicted

    def _kept_at(self, moment: MomentName) -> Container[str]:
        return self.keep.get(self.plan.step_of(moment), ())

    def _add_gradients(self, pieces: Iterable[Piece]) -> None:
        if self._step in self.plan.predicted:
            self._wait_for_room()
            self.writer.add_gradients(pieces)

    def _add_call(self, call: Call) -> None:
        if self._step in self.plan.predicted:
            with stage("capturing", "harness"):
                self.writer.add_call(call)
