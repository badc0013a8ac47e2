"""Runs jobs on the machines that torchrun has gathered: rank N of each job in torchrun's slot N."""

from __future__ import annotations

import contextlib
import os
import threading
from pathlib import Path

from harness.errors import HarnessError, InputError
from harness.launch.devices import choose_device
from harness.launch.jobs import Job, Outcome
from harness.launch.launcher import Launcher, OnStage
from harness.launch.mail import Mail
from harness.launch.roster import Roster, Team


class ClusterLauncher(Launcher):
    """Takes no leases: whoever started torchrun has given it these GPUs."""

    def __init__(self, device: str, mail: Mail, work: Path | None) -> None:
        super().__init__(device)
        self.wanted_device, self.work, self.slots = device, work, mail.slots
        self.roster = Roster(mail)
        self._gpus_in_use = threading.Lock()

    def gather(self, seconds: float) -> None:
        """Waits for the agents, and settles the device by what they have."""
        self.roster.wait_for_all(seconds)
        agents = self.roster.agents
        for slot, agent in sorted(agents.items()):
            mark = Path(agent["mark"] or "")
            if self.work and not (mark.parent == self.work and mark.exists()):
                raise InputError(
                    f"--work {self.work}: rank {slot} on {agent['host']} has another folder; "
                    "name one that every node has at the same path"
                )
        without = [slot for slot, agent in sorted(agents.items()) if not agent["has_gpu"]]
        self.device = choose_device(self.wanted_device, 0 if without else self.slots)
        if self.device == "cuda" and without:
            raise HarnessError(
                f"--device cuda: rank {without[0]} on {agents[without[0]]['host']} has no GPU of its own"
            )

    def shortage(self, ranks: int) -> str | None:
        return f"needs {ranks} ranks, and torchrun started {self.slots}" if ranks > self.slots else None

    def run(self, job: Job, on_stage: OnStage = lambda _: None) -> Outcome:
        if not job.uses_device:
            return super().run(job, on_stage)
        if shortage := self.shortage(job.ranks):
            raise HarnessError(shortage)
        team = Team(self.roster, job.ranks)
        with self._gpus_in_use if self.device == "cuda" else contextlib.nullcontext():
            team.call_roll(next(self._tickets), self.device)  # so that no agent's start-up counts against the deadline
            environments = {rank: self._placement(rank, job.ranks) for rank in range(job.ranks)}
            outcome = self._supervise(job, team, environments, on_stage)
            if outcome.crash:
                # A lost node first shows as an error in its peers, which is no fault of the code under test.
                team.call_roll(next(self._tickets), self.device)
            return outcome

    def close(self) -> None:
        super().close()
        self.roster.close()

    def _placement(self, rank: int, ranks: int) -> dict[str, str]:
        agents = self.roster.agents
        placement = {
            "LOCAL_RANK": str(agents[rank]["local_rank"]),
            "LOCAL_WORLD_SIZE": str(sum(agents[other]["node"] == agents[rank]["node"] for other in range(ranks))),
            "MASTER_ADDR": os.environ["MASTER_ADDR"],  # unused, but Accelerate refuses several nodes without it
        }
        if self.work:  # ops are compiled on the first node and imported on all
            placement["ROUNDTRIP_CACHE"] = os.environ.get("ROUNDTRIP_CACHE") or str(self.work / "cache")
        return placement
