"""Checks that a checkpoint's files come from one run and one step."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from harness.errors import CheckpointError
from harness.formats.expert_names import options_of
from harness.formats.files.integrity import saved_name
from harness.formats.files.stand_ins import holds_foreign, with_tensors
from harness.formats.files.stored import AnyTensor, loaded
from harness.formats.folders import is_of_a_part, ranks_in
from harness.formats.stacked import flat_runs
from harness.formats.stamps import STAMP
from harness.formats.zero.partitioned import Shards, inner_state
from harness.formats.zero.tp_rank_state import PER_PARTITION, Span, TpRankState
from harness.scenario.settings import offloads_optimizer, setting
from harness.state.names import MASTER
from harness.state.values import plain

_SAMPLE = 1024  # elements in a row. A step moves nearly every weight, so a few rows of a span tell as much as all.
_SAMPLES = 8
IF_DELIBERATE = "If that is deliberate, pass --no-strict"
_NOT_ONE_SAVE = "they are not from one save"
# The rest of a config may differ from rank to rank, as a job's name or a path does.
_SHARED_SETTINGS = (
    *("zero_optimization.stage", "zero_optimization.sub_group_size", "zero_optimization.round_robin_gradients"),
    *("fp16", "bf16", "bfloat16", "optimizer", "scheduler", "gradient_clipping", "tensor_parallel.autotp_size"),
    *("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"),
)


def check_names(files: Iterable[Path]) -> None:
    for file in files:
        name = saved_name(file)
        if name and ranks_in(name) not in (None, ranks_in(file.name)):
            raise CheckpointError(f"{file}: it was saved as {name}, so it holds another rank's state")
        if name and is_of_a_part(name) and name != file.name:
            raise CheckpointError(f"{file}: it was saved as {name}, so it holds another part of the model")


def check_groups(models: Shards, shards: Shards) -> None:
    """Of the ranks that have the same groups, as the stages of a pipeline need not."""
    check_same(models, "scheduler", lambda content: readable(content.get("lr_scheduler") or {}))
    check_same(shards, "groups' options", _options, f"{_NOT_ONE_SAVE}, or else {PER_PARTITION}")


def check_files(models: Shards, shards: Shards, strict: bool) -> None:
    """`shards` are whole optimizer files."""
    if strict:
        check_same(models + shards, "DeepSpeed config", _shared_settings, f"{_NOT_ONE_SAVE}. {IF_DELIBERATE}")
    check_same(models + shards, "DeepSpeed version", lambda content: content.get("ds_version"))
    check_same(models, "step", lambda content: content["global_steps"])
    check_same(
        shards,
        "loss scale",
        lambda content: getattr(content["optimizer_state_dict"].get("loss_scaler"), "__dict__", {}),
    )
    for file, content in shards:
        stamp = content["optimizer_state_dict"].get(STAMP)
        if stamp and stamp["global_steps"] != models[0][1]["global_steps"]:
            raise CheckpointError(
                f"{file}: it is from step {stamp['global_steps']}, and {models[0][0].name} from step "
                f"{models[0][1]['global_steps']}"
            )


def _shared_settings(content: dict[str, Any]) -> dict[str, Any]:
    config = content.get("ds_config")
    if not isinstance(config, dict):
        return {}
    return readable({name: setting(config, name) for name in _SHARED_SETTINGS}) | {
        "offload": offloads_optimizer(config)
    }


def _options(content: dict[str, Any]) -> list[dict[str, Any]]:
    return options_in(inner_state(content["optimizer_state_dict"]))


def options_in(state_dict: dict[str, Any]) -> list[dict[str, Any]]:
    return [readable(options_of(group)) for group in state_dict["param_groups"]]


def readable(fields: dict[str, Any]) -> dict[str, Any]:
    """An object of the user's may well hold something that is the rank's own."""
    return {name: with_tensors(value) for name, value in fields.items() if not holds_foreign(value)}


def check_same(files: Shards, what: str, read: Callable[[Any], Any], cause: str = _NOT_ONE_SAVE) -> None:
    values = [repr(plain(read(content))) for _, content in files]
    if len(counts := Counter(values)) < 2:
        return
    usual = counts.most_common(1)[0][0]  # so that the odd file out is the one named
    odd = next(index for index, value in enumerate(values) if value != usual)
    shown = f" ({values[odd]} against {usual})" if len(values[odd]) < 20 else ""
    raise CheckpointError(
        f"{files[odd][0]}: its {what} and {files[values.index(usual)][0].name}'s disagree{shown}; {cause}"
    )


def check_shard_counts(shards: Shards) -> None:
    """One TP rank's shards step together. While the learning rate is 0, only their counts tell steps apart."""
    first: dict[Any, tuple[Any, Path]] = {}
    for file, shard in shards:
        for index, state in inner_state(shard)["state"].items():
            if (count := state.get("step")) is not None and not getattr(count, "ndim", 0):
                usual, other = first.setdefault(index, (plain(count), file))
                if plain(count) != usual:
                    raise CheckpointError(
                        f"{file}: its optimizer has taken {plain(count):g} steps, and {other.name}'s {usual:g}; "
                        "the shards are from different steps"
                    )


def check_weights(file: Path, weights: dict[str, AnyTensor], rank_state: TpRankState) -> None:
    """Below ZeRO-3 the module is saved with its working weights, which are the shards' master weights, rounded."""
    # A schedule-free optimizer is saved in its evaluation mode, which moves the master weights alone.
    if not all(group.get("train_mode", True) for group in rank_state.groups):
        return
    for name in filter(weights.__contains__, rank_state.group_of):
        if found := departure(weights[name], rank_state.spans.get((name, MASTER), [])):
            span, working = found
            raise CheckpointError(
                f"{span.file}: its weights of {name} are not those in {getattr(working, 'file', file).name}; the files "
                f"are from different steps, or the weights were changed behind the optimizer's back. {IF_DELIBERATE}"
            )


def departure(weight: AnyTensor, masters: list[Span]) -> tuple[Span, AnyTensor] | None:
    """The first of the master weights' spans that the working weights are not, and the run of these that it meets."""
    runs = flat_runs(weight) if masters else []
    for span in masters:
        stop = span.start + len(span.values)
        if stop > weight.numel():
            return span, weight
        size = len(runs[0][1])
        for start, values in runs[span.start // size : -(-stop // size)]:
            low, high = max(start, span.start), min(start + size, stop)
            if not _is_rounded(values[low - start : high - start], span.values[low - span.start : high - span.start]):
                return span, values
    return None


def _is_rounded(working: AnyTensor, master: AnyTensor) -> bool:
    for start in range(0, len(master), max(_SAMPLE, len(master) // _SAMPLES)):
        found, exact = loaded(working[start : start + _SAMPLE]), loaded(master[start : start + _SAMPLE])
        rounded = exact.to(found.dtype)
        if not torch.equal(rounded, found) and not torch.equal(rounded.nan_to_num(), found.nan_to_num()):
            return False
    return True


def check_step_counts(file: Path, model: dict[str, Any], shards: Shards, rank_state: TpRankState) -> None:
    """At ZeRO-3 only the optimizer's own step count ties a shard that has no stamp to the model file."""
    # An optimizer that builds a preconditioner first, as SOAP does, counts one step fewer.
    if rank_state.obstacles or all(STAMP in shard for _, shard in shards):
        return
    applied = model["global_steps"] - model["skipped_steps"]
    for (_, state), (value, shard_file) in rank_state.scalars.items():
        if state == "step" and plain(value) != applied:
            raise CheckpointError(
                f"{file}: it is from step {applied}, and the optimizer in {shard_file.name} has taken {plain(value):g} "
                f"steps; the files are from different steps, or the optimizer was reset. {IF_DELIBERATE}"
            )
