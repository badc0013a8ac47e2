"""Lets Accelerate, and so Trainer, run FSDP2 on a CPU, where they otherwise ignore the request and run DDP."""

from __future__ import annotations

import functools
from typing import Any


@functools.cache  # once for each process
def allow_fsdp_on_cpu() -> None:
    """Call it before the `Accelerator` or the `Trainer` is made. A run that asks for no FSDP is left as it is."""
    from accelerate.state import AcceleratorState, PartialState
    from accelerate.utils import DistributedType

    upstream = AcceleratorState.__init__

    @functools.wraps(upstream)
    def promoting(state: Any, *arguments: Any, **keywords: Any) -> None:
        upstream(state, *arguments, **keywords)
        plugin = keywords.get("fsdp_plugin")
        if plugin is None or state.device.type != "cpu" or state.distributed_type == DistributedType.FSDP:
            return
        state.fsdp_plugin = plugin
        # Each new state object starts from the second.
        state.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP
        if state.mixed_precision != "no":
            plugin.set_mixed_precision(state.mixed_precision)

    AcceleratorState.__init__ = promoting
