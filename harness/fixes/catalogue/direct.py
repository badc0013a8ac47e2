"""direct: `load_checkpoint` takes the newest save at any stage, DP, TP, EP and PP, straight from its shards."""

from __future__ import annotations

from typing import Any

from harness.fixes.catalogue import universal
from harness.fixes.patching import ENGINE, Fix, Wrapper


def _wrappers() -> dict[str, Wrapper]:
    from harness.fixes.direct import wrappers

    return {
        f"{ENGINE}.load_checkpoint": wrappers.load_checkpoint,
        f"{ENGINE}._save_checkpoint": wrappers.save_model_file,
        f"{ENGINE}._save_moe_checkpoint": wrappers.save_with_experts,
        f"{ENGINE}._save_zero_checkpoint": wrappers.save_shard,
    }


def _of_front_ends(name: str) -> Wrapper:
    """That module needs torch, so it is imported at the first call."""

    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        from harness.fixes.direct import front_ends

        return getattr(front_ends, name)(*arguments, **keywords)

    return wrapper


FIX = Fix(
    name="direct",
    wrong="A checkpoint loads only at the layout that saved it, unless it is converted and a flag is set. While that "
    "flag is set, a restart goes back to the conversion, whatever has been saved since.",
    remove_when="DeepSpeed loads its own checkpoints at any layout.",
    can_matter=lambda scenario: any(phase.resume == "direct" for phase in scenario.phases[1:]),
    wraps=_wrappers,
    wraps_on_import={
        "transformers.trainer:Trainer._load_rng_state": _of_front_ends("load_trainers_generators"),
        "transformers.trainer:Trainer._inner_training_loop": _of_front_ends("train_with_own_batch"),
        "accelerate.accelerator:load_accelerator_state": _of_front_ends("load_accelerates_state"),
    },
    uses=(f"{ENGINE}._load_checkpoint", f"{ENGINE}._load_zero_checkpoint", *universal.FIX.uses),
)
