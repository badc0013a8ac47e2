"""universal: load every optimizer's state from a universal checkpoint, at any stage, and save what converting needs."""

from __future__ import annotations

from packaging.version import Version

from harness.fixes.patching import ENGINE, ZERO3, ZERO12, Fix, Wrapper


def _wrappers() -> dict[str, Wrapper]:
    from deepspeed import __version__ as release

    from harness.fixes.universal import wrappers

    # From 0.20.4 on upstream escapes the path itself, and would find nothing under one that is escaped twice.
    escapes = Version(Version(release).base_version) >= Version("0.20.4")
    escaping = {} if escapes else {f"{ENGINE}._get_all_ckpt_names": wrappers.find_model_files}
    return {
        **escaping,
        f"{ENGINE}._load_checkpoint": wrappers.load_model_file,
        f"{ENGINE}._load_zero_checkpoint": wrappers.load_partitions,
        f"{ENGINE}._save_checkpoint": wrappers.save_model_file,
        f"{ENGINE}._save_moe_checkpoint": wrappers.save_with_experts,
        f"{ENGINE}._save_zero_checkpoint": wrappers.save_shard,
    }


FIX = Fix(
    name="universal",
    wrong="Universal checkpoints carry only Adam's state, lose frozen weights, and scramble weights under "
    "round_robin_gradients. Before 0.20.4 they do not load at another stage, and at ZeRO-3 give all groups the first "
    "one's options and one shared step count.",
    link="https://github.com/deepspeedai/DeepSpeed/issues/8608",
    remove_when="DeepSpeed's converter and loaders carry every state, and frozen weights.",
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
