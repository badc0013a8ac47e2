"""elastic-checkpoint: a checkpoint saved with `elastic_checkpoint: true` resumes with its optimizer state.

The elastic format drops the groups' options, cuts Muon's momentum as if it were a partition, and loads only
optimizers that count steps in their groups. The setting's one remaining use, loading weights at another DP, does not
need it for the states. So they are saved whole beside it.
"""

from __future__ import annotations

from typing import Any

from harness.checkpoint.contents import WHOLE_STATE
from harness.fixes.patching import ZERO12, Fix, Wrapper, overridden


def _save(upstream: Wrapper, self: Any) -> dict[str, Any]:
    saved = upstream(self)
    # The tensors share their memory with the elastic ones, so the file does not grow.
    return saved | {WHOLE_STATE: self.optimizer.state_dict()} if self.elastic_checkpoint else saved


def _load(upstream: Wrapper, self: Any, shards: list[Any], load_optimizer_states: bool = True, *arguments: Any) -> None:
    if not load_optimizer_states or not any(shard and WHOLE_STATE in shard for shard in shards):
        return upstream(self, shards, load_optimizer_states, *arguments)
    whole = [shard and shard | {"base_optimizer_state": shard[WHOLE_STATE]} for shard in shards]
    with overridden(self, elastic_checkpoint=False):
        return upstream(self, whole, load_optimizer_states, *arguments)


FIX = Fix(
    name="elastic-checkpoint",
    wrong="With elastic_checkpoint, ZeRO-1/2 cannot load a torch optimizer's state, and saves no learning rates.",
    remove_when="DeepSpeed removes elastic_checkpoint, which it has deprecated.",
    wraps={f"{ZERO12}.state_dict": _save, f"{ZERO12}._load_legacy_checkpoint": _load},
)
