"""universal: load every optimizer's state from a universal checkpoint, at any stage, and save what converting needs."""

from __future__ import annotations

from harness.fixes.patching import ENGINE, ZERO3, ZERO12, Fix, Wrapper


def _wrappers() -> dict[str, Wrapper]:
    from harness.fixes.universal import wrappers

    return {
        f"{ENGINE}._load_checkpoint": wrappers.load_model_file,
        f"{ENGINE}._load_zero_checkpoint": wrappers.load_partitions,
        f"{ENGINE}._get_all_ckpt_names": wrappers.find_model_files,
        f"{ENGINE}._save_checkpoint": wrappers.save_model_file,
        f"{ENGINE}._save_moe_checkpoint": wrappers.save_with_experts,
        f"{ENGINE}._save_zero_checkpoint": wrappers.save_shard,
    }


FIX = Fix(
    name="universal",
    wrong="Universal checkpoints carry only Adam's state, do not load at another stage, lose frozen weights, scramble "
    "weights under round_robin_gradients, and at ZeRO-3 give all groups the first one's options and one shared "
    "step count.",
    link="https://github.com/deepspeedai/DeepSpeed/issues/8608",
    remove_when="DeepSpeed's loaders take state names and options from each group.",
    can_matter=lambda scenario: any(phase.resume == "universal" for phase in scenario.phases[1:]),
    wraps=_wrappers,
    uses=(
        f"{ZERO12}._is_muon_group",
        f"{ZERO12}.update_lp_params",
        f"{ZERO12}._wait_for_offload_copies",
        f"{ZERO3}._reassign_or_swap_out_partitioned_parameters",
        "deepspeed.checkpoint.affine:ParamAffineMap",
    ),
)
