"""What a checkpoint's model files say."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness.errors import CheckpointError
from harness.formats import expert_names, experts
from harness.formats.contents import Checkpoint
from harness.formats.files import pickles
from harness.formats.files.stand_ins import with_tensors
from harness.formats.files.stored import AnyTensor, loaded, place_of
from harness.formats.folders import EXPERTS_WITH_MORE, PIPELINE_WITH_TP, Listing, model_file_name, unknown_layout
from harness.formats.stamps import STAMP
from harness.scenario.settings import setting
from harness.state.names import BUFFER

_REQUIRED = ("module", "global_steps", "skipped_steps", "dp_world_size", "mp_world_size", "ds_config")
_WRAPPED = "_checkpoint_wrapped_module"


def read_model_file(path: Path) -> dict[str, Any]:
    content = pickles.load(path, lazy=True)
    if not isinstance(content, dict) or any(key not in content for key in _REQUIRED):
        raise CheckpointError(f"{path}: this is not a DeepSpeed model file, or it is of a release that is too old")
    if _has_only_a_pipelines_buffers(path, content):
        content["module"] = None
    _check_layout(path, content)
    if content["module"] is not None:  # which a pipeline keeps in the files of its layers
        content["module"] = under_live_names(content["module"], buffer_names(content))
    if "lr_scheduler" in content:
        content["lr_scheduler"] = with_tensors(content["lr_scheduler"])
    return content


def _has_only_a_pipelines_buffers(path: Path, content: dict[str, Any]) -> bool:
    """From 0.20.4 on, the stock converter puts them where a pipeline has saved no module."""
    module, stages = content["module"], (content.get("checkpoint_parallel_dimensions") or {}).get("pp_degree", 1)
    if not module or stages == 1 or not (path.parent / "zero").is_dir():
        return False
    trained = {name for shapes in content.get("param_shapes") or () for name in shapes}
    return trained.isdisjoint(module) and all(name.partition(".")[0].isdigit() for name in module)


def _check_layout(path: Path, content: dict[str, Any]) -> None:
    degrees = content.get("checkpoint_parallel_dimensions") or {}
    if experts.has_experts(content):
        if content["mp_world_size"] > 1 or max(degrees.values(), default=1) > 1:
            raise unknown_layout(path, EXPERTS_WITH_MORE)
    elif content["module"] is None:
        if degrees.get("pp_degree", content["mp_world_size"]) != content["mp_world_size"]:
            raise unknown_layout(path, PIPELINE_WITH_TP)
    elif degrees.get("pp_degree", 1) > 1:
        raise unknown_layout(path, "a pipeline that is not a PipelineModule")


def saved_name(live_name: str) -> str:
    """Its name in a state_dict."""
    return ".".join(part for part in live_name.split(".") if part != _WRAPPED)


def under_live_names(module: dict[str, Any], buffers: set[str]) -> dict[str, Any]:
    """torch's checkpoint_wrapper takes itself out of a state_dict's names, and DeepSpeed's other lists keep it.

    The state_dict's metadata has every module under its true path. Around the whole model, the wrapper takes itself
    out of the parameters' live names too.
    """
    paths = sorted((path for path in getattr(module, "_metadata", ()) if _WRAPPED in path.split(".")), key=len)
    live = {saved_name(path): path for path in paths}
    if not live:
        return module
    renamed = {}
    for name, value in module.items():
        owner, _, own_name = name.rpartition(".")
        live_name = f"{live[owner]}.{own_name}" if owner in live else name
        renamed[live_name if "" not in live or live_name in buffers else name] = value
    return renamed


def begin(listing: Listing, kind: str) -> Checkpoint:
    """A checkpoint with what its first model file gives: the layout and the counters."""
    shared = any(dp_rank is None for _, dp_rank in listing.models)
    per_dp_rank = not shared and (bool(listing.models) or _is_zero3(listing))
    dp_rank = 0 if per_dp_rank else None
    header = read_model_file(listing.folder / model_file_name(0, dp_rank))
    zero = stage_of(header, listing)
    model_files = [listing.folder / model_file_name(tp_rank, dp_rank) for tp_rank in range(header["mp_world_size"])]
    checkpoint = Checkpoint(
        listing.folder, kind, zero, header["dp_world_size"], len(model_files), header, model_files, []
    )
    if header["module"] is None:
        checkpoint.tp, checkpoint.pp = 1, len(model_files)
    if experts.has_experts(header):
        checkpoint.ep = experts.degree_of(model_files[0], header, listing)
        checkpoint.stacked = expert_names.stacked_names(header)
    return checkpoint


def add_buffers(checkpoint: Checkpoint) -> None:
    """Call it once the header has the whole module."""
    buffers = buffer_names(checkpoint.header)
    for name, tensor in distinct_tensors(checkpoint.header).items():
        if name in buffers:
            checkpoint.entries[name, BUFFER] = functools.partial(loaded, tensor)


def stage_of(header: dict[str, Any], listing: Listing) -> int:
    if isinstance(header["ds_config"], dict):
        stage = setting(header, "ds_config.zero_optimization", 0)
        return int(stage.get("stage", 0) if isinstance(stage, dict) else stage)
    # Older releases save the config's path if that is what they were given.
    if header["module"] is None:  # a pipeline has only these two
        return 0 if header.get("param_shapes") is None else 1
    if shards := list(listing.optimizers.values()):
        return int(setting(pickles.load(shards[0], lazy=True), "optimizer_state_dict.zero_stage", 1))
    is_partitioned = not any(weight.numel() for weight in module_weights(header).values())
    return 0 if header.get("param_shapes") is None else 3 if is_partitioned else 2


def _is_zero3(listing: Listing) -> bool:
    """Asked only when no model file is left, to name the one that is missing."""
    shards = list(listing.optimizers.values())
    return bool(shards) and setting(pickles.load(shards[0], lazy=True), "optimizer_state_dict.zero_stage") == 3


def excludes_frozen(checkpoint: Checkpoint) -> Callable[[str], bool]:
    """Tells whether a frozen weight was left out on purpose, by `exclude_frozen_parameters`, as Trainer's LoRA does."""
    header, trained = checkpoint.header, {name for members in checkpoint.members for name in members}
    if checkpoint.zero >= 2:
        is_excluding = "frozen_param_shapes" in header and header["frozen_param_shapes"] is None
    else:  # nothing records it, but then no frozen weight is there, unless under the second name of a tie
        kept = {name for name, weight in module_weights(header).items() if name not in trained and weight.numel()}
        # The experts' files leave nothing out.
        kept = {name for name in kept if name not in checkpoint.stacked and not expert_names.parse(name)}
        second_names = header.get("shared_params") or {}
        if STAMP in header:
            second_names = kept - set(header[STAMP]["frozen"])
        is_excluding = kept <= set(second_names)
    modules = getattr(header["module"], "_metadata", None)  # has every module, even one of which nothing was kept

    def is_excluded(name: str) -> bool:
        was_there = modules is None or name.rpartition(".")[0] in modules
        return is_excluding and was_there and name not in header["module"]

    return is_excluded


def buffer_names(header: dict[str, Any]) -> set[str]:
    return set(header.get("buffer_names") or ())


def first_names(model_file: dict[str, Any]) -> dict[str, str]:
    """For each tensor of the module, its own name, or the first name of the one that it is tied to."""
    by_place: dict[Any, str] = {}
    return {
        name: by_place.setdefault((getattr(tensor, "file", None), place_of(tensor)), name) if tensor.numel() else name
        for name, tensor in model_file["module"].items()
        if isinstance(tensor, AnyTensor) and not name.endswith("_extra_state")
    }


def distinct_tensors(model_file: dict[str, Any]) -> dict[str, AnyTensor]:
    """The module's tensors, a tied one under its first name only."""
    return {name: model_file["module"][name] for name, first in first_names(model_file).items() if name == first}


def module_weights(model_file: dict[str, Any]) -> dict[str, AnyTensor]:
    """The working weights below ZeRO-3, frozen ones included."""
    buffers = buffer_names(model_file)
    return {name: tensor for name, tensor in distinct_tensors(model_file).items() if name not in buffers}
