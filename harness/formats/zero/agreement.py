"""Checks that a checkpoint's files come from one run and one step."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from harness.errors import CheckpointError
from harness.formats.files.integrity import saved_name
from harness.formats.files.stand_ins import holds_foreign, with_tensors
from harness.formats.files.stored import AnyTensor, flattened, loaded
from harness.formats.folders import ranks_in
from harness.formats.model_file import module_weights
from harness.formats.stamps import STAMP
from harness.formats.zero.partitioned import Shards, inner_state
from harness.formats.zero.tp_rank_state import PER_PARTITION, TpRankState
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


def check_files(models: Shards, shards: Shards, strict: bool) -> None:
    """`shards` are whole optimizer files."""
    for file, _ in models + shards:
        name = saved_name(file)
        if name and ranks_in(name) not in (None, ranks_in(file.name)):
            raise CheckpointError(f"{file}: it was saved as {name}, so it holds another rank's state")
    if strict:
        _same(models + shards, "DeepSpeed config", _shared_settings, f"{_NOT_ONE_SAVE}. {IF_DELIBERATE}")
    _same(models + shards, "DeepSpeed version", lambda content: content.get("ds_version"))
    _same(models, "step", lambda content: content["global_steps"])
    _same(models, "scheduler", lambda content: _readable(content.get("lr_scheduler") or {}))
    _same(shards, "groups' options", _options, f"{_NOT_ONE_SAVE}, or else {PER_PARTITION}")
    _same(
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
    return _readable({name: setting(config, name) for name in _SHARED_SETTINGS}) | {
        "offload": offloads_optimizer(config)
    }


def _options(content: dict[str, Any]) -> list[dict[str, Any]]:
    groups = inner_state(content["optimizer_state_dict"])["param_groups"]
    return [_readable({k: v for k, v in group.items() if k not in ("params", "param_names")}) for group in groups]


def _readable(fields: dict[str, Any]) -> dict[str, Any]:
    """An object of the user's may well hold something that is the rank's own."""
    return {name: with_tensors(value) for name, value in fields.items() if not holds_foreign(value)}


def _same(files: Shards, what: str, read: Callable[[Any], Any], cause: str = _NOT_ONE_SAVE) -> None:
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


def check_weights(file: Path, model: dict[str, Any], rank_state: TpRankState) -> None:
    """Below ZeRO-3 the model file has the working weights, which are the shards' master weights, rounded."""
    for name, weight in module_weights(model).items():
        spans = rank_state.spans.get((name, MASTER), [])
        flat = flattened(weight) if spans else weight
        for span in spans:
            if not _is_rounded(flat[span.start : span.start + len(span.values)], span.values):
                raise CheckpointError(
                    f"{span.file}: its weights of {name} are not those in {file.name}; the files are from different "
                    f"steps, or the weights were changed behind the optimizer's back. {IF_DELIBERATE}"
                )


def _is_rounded(working: AnyTensor, master: AnyTensor) -> bool:
    if len(working) != len(master):
        return False
    for start in range(0, len(master), max(_SAMPLE, len(master) // _SAMPLES)):
        found, exact = loaded(working[start : start + _SAMPLE]), loaded(master[start : start + _SAMPLE])
        rounded = exact.to(found.dtype)
        if not torch.equal(rounded, found) and not torch.equal(rounded.nan_to_num(), found.nan_to_num()):
            return False
    return True


def check_step_counts(file: Path, model: dict[str, Any], rank_state: TpRankState) -> None:
    """At ZeRO-3 only the optimizer's own step count ties a shard that has no stamp to the model file."""
    applied = model["global_steps"] - model["skipped_steps"]
    for (_, state), (value, shard_file) in rank_state.scalars.items():
        if state == "step" and plain(value) != applied:
            raise CheckpointError(
                f"{file}: it is from step {applied}, and the optimizer in {shard_file.name} has taken {plain(value):g} "
                f"steps; the files are from different steps, or the optimizer was reset. {IF_DELIBERATE}"
            )
