"""How a phase spreads a run over its ranks."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

EngineName = Literal["deepspeed", "fsdp2", "ddp"]


class Coordinates(NamedTuple):
    dp: int
    tp: int
    pp: int = 0
    ep: int = 0
    sp: int = 0


@dataclass(frozen=True, order=True)
class Layout:
    zero: int  # 0 for an engine that has no stages
    dp: int
    tp: int = 1
    accumulate: int = 1
    engine: EngineName = "deepspeed"
    ep: int = 1  # among the DP ranks
    pp: int = 1
    sp: int = 1
    replicas: int = 1  # among the DP ranks

    @property
    def ranks(self) -> int:
        return self.pp * self.dp * self.sp * self.tp

    @property
    def is_deepspeeds(self) -> bool:
        return self.engine == "deepspeed"

    @property
    def partitions_state(self) -> bool:
        """Whether the DP ranks each hold a stretch of the optimizer's state."""
        if self.engine == "fsdp2":
            return self.dp > self.replicas
        return self.zero > 0 and self.dp * self.sp > 1

    @property
    def kind(self) -> str:
        """The engine, with its way of sharding."""
        if self.engine == "fsdp2":
            return "HSDP" if self.replicas > 1 else "FSDP2"
        return "DDP" if self.engine == "ddp" else f"ZeRO-{self.zero}"

    def coordinates(self, rank: int) -> Coordinates:
        """The ranks that split one layer or one sequence are neighbours, and a pipeline's stages are furthest apart."""
        rest, tp = divmod(rank, self.tp)
        rest, sp = divmod(rest, self.sp)
        pp, dp = divmod(rest, self.dp)
        return Coordinates(dp, tp, pp, dp % self.ep, sp)

    def holds_state_like(self, other: Layout) -> bool:
        """Whether each rank holds the same part of the state in both."""
        return self._for_state() == other._for_state()

    def _for_state(self) -> Layout:
        """The ranks that share a sequence hold the state as DP ranks do."""
        return replace(self, dp=self.dp * self.sp, sp=1, accumulate=1)

    def __str__(self) -> str:
        degrees = {"R": self.replicas, "EP": self.ep, "PP": self.pp, "SP": self.sp, "TP": self.tp, "x": self.accumulate}
        return " ".join([self.kind, f"DP{self.dp}", *(f"{axis}{size}" for axis, size in degrees.items() if size > 1)])
