"""muon-clip: clip the raw gradients, before Muon's momentum and Newton-Schulz see them.

ZeRO takes its norm after Muon has replaced each gradient with its update. So the wrappers take upstream's own norm
first, scale Muon's gradients by it, run upstream's Muon, and then keep upstream from clipping the update.
"""

from __future__ import annotations

from harness.fixes import coverage
from harness.fixes.patching import ENGINE, ZERO3, ZERO12, Fix, Wrapper
from harness.optimizers.families.muon import MUON


def _wrappers() -> dict[str, Wrapper]:
    from harness.fixes.muon import clipping, scaled_momentum

    return {
        f"{ENGINE}._configure_optimizer": coverage.note_layout,
        f"{ENGINE}._save_checkpoint": scaled_momentum.mark_save,
        f"{ENGINE}.load_checkpoint": scaled_momentum.load_engine,
        f"{coverage.MUON_OPTIMIZER}.load_state_dict": scaled_momentum.load_muon,
        f"{ZERO12}.independent_gradient_partition_epilogue": clipping.end_backward,
        f"{ZERO12}.get_flat_partition": clipping.partition_without_muon,
        f"{ZERO12}.step": clipping.step_zero12,
        f"{ZERO3}._apply_muon_to_accumulated_grads": clipping.muon_zero3,
        f"{ZERO3}._get_norm_groups": clipping.norms_zero3,
        f"{ZERO3}.unscale_and_clip_grads": clipping.unscale_zero3,
    }


FIX = Fix(
    name="muon-clip",
    wrong="ZeRO-1, 2 and 3 clip Muon's orthogonalised update, whose norm is far above 1 whatever the gradient was.",
    link="https://github.com/deepspeedai/DeepSpeed/issues/8439",
    remove_when="ZeRO takes its norm before it runs Muon.",
    can_matter=lambda scenario: scenario.uses(MUON),
    wraps=_wrappers,
    uses=(
        f"{ZERO12}._is_muon_group",
        f"{ZERO12}.has_overflow",
        f"{ZERO12}._commit_muon_momentum",
        f"{ZERO12}._muon_update_lacks_loss_scale",
        f"{ZERO12}._apply_muon_updates_cpu_offload",
        f"{ZERO12}._wait_for_offload_copies",
        f"{ZERO3}._muon_update_lacks_loss_scale",
        "deepspeed.runtime.utils:combine_grad_norm_groups",
    ),
)
