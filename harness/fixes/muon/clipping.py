"""The wrappers of muon-clip: they take the norm of the raw gradients, and only then let Muon run."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from harness.errors import HarnessError
from harness.fixes import coverage
from harness.fixes.partitions import MOMENTUM
from harness.fixes.patching import Wrapper, overridden

_WAITING = "_roundtrip_waiting_muon_groups"
_HAS_SEEN_BACKWARD = "_roundtrip_has_seen_backward"
_IS_DUE = "_roundtrip_muon_is_due"
_RAW_NORMS = "_roundtrip_raw_norms"


class _Waiting(NamedTuple):
    gradients: list[torch.Tensor]  # raw, of each whole matrix that touches this rank's partition
    run_muon: Callable[[], Any]


def _is_covered(optimizer: Any) -> bool:
    return coverage.covers("muon-clip", coverage.unknown_around_muon(optimizer), "Muon's update is clipped as before")


def _muon_groups(optimizer: Any) -> list[int]:
    """Those of ZeRO-1/2 that this fix acts on. They are the same on every rank, whatever its partition holds."""
    groups = [index for index, group in enumerate(optimizer.bit16_groups) if group and optimizer._is_muon_group(group)]
    return groups if groups and _is_covered(optimizer) else []


def _clip_factor(scaled_norm: Any, optimizer: Any) -> torch.Tensor | float:
    """Rounded as upstream rounds it for the other groups, so that all get one factor."""
    if optimizer.clip_grad <= 0:
        return 1.0
    return 1.0 / ((scaled_norm / optimizer.loss_scale + 1e-6) / optimizer.clip_grad).clamp(min=1.0)


def _unscaled(gradients: list[torch.Tensor], factor: torch.Tensor | float) -> list[torch.Tensor]:
    # Unscaled gradients underflow in fp16, which is why there is a loss scale. So Muon gets them in fp32.
    widened = [gradient.float() if gradient.dtype == torch.float16 else gradient for gradient in gradients]
    return widened if isinstance(factor, float) and factor == 1 else [gradient.mul_(factor) for gradient in widened]


def _is_valid(norm: Any) -> bool:
    return 0 <= norm.item() < float("inf")


def end_backward(upstream: Wrapper, self: Any, *arguments: Any, **keywords: Any) -> Any:
    vars(self)[_HAS_SEEN_BACKWARD] = True
    return upstream(self, *arguments, **keywords)


def partition_without_muon(upstream: Wrapper, self: Any, matrices: list[Any], *arguments: Any, **keywords: Any) -> Any:
    """ZeRO-1/2 runs Muon at the end of backward. This keeps the raw gradients, and the call for `step` to make."""
    index = keywords.get("param_group_idx")
    if _IS_DUE in vars(self) or not matrices or index not in _muon_groups(self):
        return upstream(self, matrices, *arguments, **keywords)
    with contextlib.ExitStack() as stack:
        for matrix in matrices:
            stack.enter_context(overridden(matrix, use_muon=False))
        partition = upstream(self, matrices, *arguments, **keywords)
    # The call goes through the class, and so through any other fix's wrapper too.
    call = functools.partial(self.get_flat_partition, matrices, *arguments, **keywords)
    vars(self).setdefault(_WAITING, {})[index] = _Waiting(self.all_grad_tensors[index], call)
    return partition


def _run_waiting_muon(optimizer: Any, index: int, factor: torch.Tensor | float) -> None:
    waiting = vars(optimizer)[_WAITING].pop(index)
    optimizer.all_grad_tensors[index] = _unscaled(waiting.gradients, factor)
    with overridden(optimizer, **{_IS_DUE: True}):
        optimizer.averaged_gradients[index] = waiting.run_muon()


def step_zero12(upstream: Wrapper, self: Any, *arguments: Any, **keywords: Any) -> Any:
    muon_groups = _muon_groups(self)
    if not muon_groups:
        return upstream(self, *arguments, **keywords)
    if self.cpu_offload:
        self._wait_for_offload_copies()
    elif not vars(self).pop(_HAS_SEEN_BACKWARD, False):  # every rank knows this, even one that holds no matrix
        raise HarnessError("muon-clip has not seen the raw gradients: it must be applied before backward")
    step = functools.partial(upstream, self, *arguments, **keywords)
    if not (coverage.is_in_pipeline(self) and self.check_grad_overflow):
        return _clip_and_step(self, muon_groups, step)
    # A stage that has no matrix steps by upstream's code, which looks for an overflow before it sums the norm.
    has_overflown = self.has_overflow(self.partition_gradients)
    with overridden(self, has_overflow=lambda *_, **__: has_overflown):
        if not has_overflown:
            return _clip_and_step(self, muon_groups, step)
        vars(self).pop(_WAITING, None)
        return step()


def _clip_and_step(self: Any, muon_groups: list[int], step: Callable[[], Any]) -> Any:
    self.groups_lacking_loss_scale.clear()
    norm = self.scaled_global_norm() if self.compute_grad_norm else None  # upstream allows no clip without one
    factor = _clip_factor(norm, self) / self.loss_scale
    if not self.cpu_offload:
        # This momentum is only staged, and upstream drops it if it skips the step.
        for index in muon_groups:
            if self.params_in_partition[index]:
                _run_waiting_muon(self, index, factor)
        self.groups_lacking_loss_scale.clear()
    elif _is_valid(norm) or (self.dtype == torch.bfloat16 and not self.check_grad_overflow):  # else it skips the step
        _unscaled([self.single_partition_of_fp32_groups[index].grad for index in muon_groups], factor)
        with overridden(self, custom_loss_scaler=True, external_loss_scale=1.0):
            self._apply_muon_updates_cpu_offload()
    unscale_and_clip = self.unscale_and_clip_grads

    def unless_muon(gradients: list[torch.Tensor], total_norm: Any) -> None:
        if not any(gradients[0] is self.single_partition_of_fp32_groups[index].grad for index in muon_groups):
            unscale_and_clip(gradients, total_norm)

    with overridden(
        self,
        scaled_global_norm=lambda: norm,
        unscale_and_clip_grads=unless_muon,
        _apply_muon_updates_cpu_offload=lambda: None,
    ):
        return step()


def muon_zero3(upstream: Wrapper, self: Any) -> None:
    if not self.use_muon or not _is_covered(self):
        return upstream(self)
    from deepspeed.runtime.utils import combine_grad_norm_groups

    self.sub_groups_lacking_loss_scale.clear()
    norms = vars(self)[_RAW_NORMS] = self._get_norm_groups()
    if not _is_valid(norm := combine_grad_norm_groups(norms)):
        return None  # upstream skips the step
    factor = _clip_factor(norm, self) / self.loss_scale
    for index in (index for index, is_muon in enumerate(self.sub_groups_using_muon) if is_muon):
        master = self.fp32_partitioned_groups_flat[index]
        if self.offload_optimizer:
            _unscaled([master.grad], factor)
        else:
            self.averaged_gradients[index] = _unscaled(self.averaged_gradients[index], factor)
        momentum = self.optimizer.state.get(master, {}).get(MOMENTUM)
        if momentum is not None and momentum.dtype == torch.float16:
            momentum.data = momentum.data.float()
    dtypes = {name: getattr(self, name) for name in ("communication_data_type", "gradient_accumulation_dtype")}
    widened = {name: torch.float32 for name, dtype in dtypes.items() if dtype == torch.float16}
    with overridden(self, custom_loss_scaler=True, external_loss_scale=1.0, **widened):
        upstream(self)
    self.sub_groups_lacking_loss_scale.clear()


def norms_zero3(upstream: Wrapper, self: Any) -> Any:
    return vars(self).pop(_RAW_NORMS, None) or upstream(self)


def unscale_zero3(upstream: Wrapper, self: Any, sub_group: int, *arguments: Any, **keywords: Any) -> None:
    if not (self.use_muon and self.sub_groups_using_muon[sub_group] and _is_covered(self)):
        upstream(self, sub_group, *arguments, **keywords)
