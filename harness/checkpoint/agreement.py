"""Checks that a checkpoint's files come from one run and one step."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from harness.checkpoint.contents import STAMP
from harness.checkpoint.folders import ranks_in
from harness.checkpoint.holdings import Holdings
from harness.checkpoint.integrity import saved_name
from harness.checkpoint.model_file import module_weights
from harness.checkpoint.partitioned import Shards, inner_state
from harness.errors import CheckpointError
from harness.state.snapshot import MASTER, plain

_SAMPLE = 256  # elements of each span. A step moves nearly every weight, so a few tell as much as all.
_IF_DELIBERATE = "If that is deliberate, pass --no-strict"


def check_files(models: Shards, shards: Shards) -> None:
    """`shards` are whole optimizer files."""
    for file, _ in models + shards:
        name = saved_name(file)
        if ranks_in(name) not in (None, ranks_in(file.name)):
            raise CheckpointError(f"{file}: it was saved as {name}, so it holds another rank's state")
    _same(models + shards, "DeepSpeed config", lambda content: content.get("ds_config"))
    _same(models + shards, "DeepSpeed version", lambda content: content.get("ds_version"))
    _same(models, "step", lambda content: content["global_steps"])
    _same(models, "scheduler", lambda content: content.get("lr_scheduler"))
    _same(shards, "groups' options", lambda content: _options(content["optimizer_state_dict"]))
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


def _options(shard: dict[str, Any]) -> list[dict[str, Any]]:
    return [{k: v for k, v in group.items() if k != "params"} for group in inner_state(shard)["param_groups"]]


def _same(files: Shards, what: str, read: Any) -> None:
    values = [repr(plain(read(content))) for _, content in files]
    usual = max(values, key=values.count, default=None)  # so that the odd file out is the one named
    for (file, _), value in zip(files, values, strict=True):
        if value != usual:
            other = files[values.index(usual or "")][0].name
            shown = f" ({value} against {usual})" if len(value) < 20 else ""
            raise CheckpointError(f"{file}: its {what} and {other}'s disagree{shown}; they are not from one save")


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


def check_weights(file: Path, model: dict[str, Any], holdings: Holdings) -> None:
    """Below ZeRO-3 the model file has the working weights, which are the shards' master weights, rounded."""
    for name, weight in module_weights(model).items():
        for span in holdings.spans.get((name, MASTER), []):
            stride = max(1, len(span.values) // _SAMPLE)
            working = weight.reshape(-1)[span.start : span.start + len(span.values) : stride]
            master = span.values[::stride].to(weight.dtype)
            if master.shape != working.shape or not torch.equal(master.nan_to_num(), working.nan_to_num()):
                raise CheckpointError(
                    f"{span.file}: its weights of {name} are not those in {file.name}; the files are from different "
                    f"steps, or the weights were changed behind the optimizer's back. {_IF_DELIBERATE}"
                )


def check_step_counts(file: Path, model: dict[str, Any], holdings: Holdings) -> None:
    """At ZeRO-3 only the optimizer's own step count ties a shard that has no stamp to the model file."""
    applied = model["global_steps"] - model["skipped_steps"]
    for (_, state), (value, shard_file) in holdings.scalars.items():
        if state == "step" and plain(value) != applied:
            raise CheckpointError(
                f"{file}: it is from step {applied}, and the optimizer in {shard_file.name} has taken {plain(value):g} "
                f"steps; the files are from different steps, or the optimizer was reset. {_IF_DELIBERATE}"
            )
