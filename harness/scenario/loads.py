"""A phase's `load`: which save it resumes from, and how much of it."""

from __future__ import annotations

from harness.scenario.values import Natural, Section


class LoadOptions(Section):
    """What is not loaded must equal a fresh engine's."""

    optimizer_states: bool = True
    """Whether to load the optimizer's states, its groups' options and the loss scale."""
    scheduler_states: bool = True
    """Whether to load the scheduler's state."""
    module_only: bool = False
    """Whether to load the model alone: no optimizer, no scheduler and no count of steps."""
    phase: Natural | None = None
    """The phase whose save is loaded, counted from 0. By default the one before."""

    @property
    def takes_optimizer(self) -> bool:
        return self.optimizer_states and not self.module_only

    @property
    def takes_scheduler(self) -> bool:
        return self.scheduler_states and not self.module_only
