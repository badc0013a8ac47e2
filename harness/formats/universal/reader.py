"""Opens a universal checkpoint: ours, and both dialects of the stock converter."""

from __future__ import annotations

import functools
import math
from pathlib import Path
from typing import Any

import torch

from harness.errors import CheckpointError
from harness.formats import expert_names, experts, pipeline
from harness.formats.contents import Checkpoint, Scalar
from harness.formats.files import pickles, tensor_file
from harness.formats.files.stand_ins import with_tensors
from harness.formats.files.stored import AnyTensor, Stored, flattened, loaded
from harness.formats.folders import Listing
from harness.formats.model_file import add_buffers, begin
from harness.formats.stamps import STAMP, is_our_index
from harness.formats.universal.layout import FORMAT, GLOBAL_FILE, IN_MODEL_FILE, MODULE_FILES, is_small, state_file
from harness.formats.universal.stock import stock_keys
from harness.formats.zero.unpartitioned import read_zero0
from harness.state.names import Key


def open_universal(listing: Listing) -> Checkpoint:
    checkpoint = begin(listing, "universal")
    saved = checkpoint.index = pickles.load(listing.folder / GLOBAL_FILE, lazy=True)
    checkpoint.loss_scaler, checkpoint.clip = saved.get("loss_scaler"), saved.get("clip_grad")
    checkpoint.groups = [expert_names.options_of(group) for group in with_tensors(saved["param_groups"])]
    if is_our_index(saved):
        if saved[STAMP]["format"] > FORMAT:
            raise CheckpointError(
                f"{listing.folder / GLOBAL_FILE}: it is of format {saved[STAMP]['format']}, from a later release"
            )
        if saved[STAMP]["global_steps"] != checkpoint.header["global_steps"]:
            raise CheckpointError(
                f"{checkpoint.model_files[0]}: it is from step {checkpoint.header['global_steps']}, and "
                f"{GLOBAL_FILE} from step {saved[STAMP]['global_steps']}"
            )
        _join_module(checkpoint, listing, saved[STAMP])
        checkpoint.members = saved[STAMP]["groups"]
        checkpoint.shapes = {name: saved[STAMP]["shapes"][name] for name in saved[STAMP]["states"]}
        keys = [(name, state) for name, states in saved[STAMP]["states"].items() for state in states]
        if in_model_file := saved[STAMP].get(IN_MODEL_FILE):
            _add_other_states(checkpoint, in_model_file)
            keys = [key for key in keys if key not in checkpoint.other_states]
    else:
        keys = stock_keys(checkpoint)
    add_buffers(checkpoint)
    states = [listing.folder / state_file(key, not is_our_index(saved)) for key in keys]
    for key, file in zip(keys, states, strict=True):
        shape = tuple(checkpoint.shapes[key[0]])
        checkpoint.entries[key] = functools.partial(_read, file, shape, checkpoint.remarks)
        if not is_small(shape):
            checkpoint.stretches[key] = functools.partial(_stretches, file, shape, checkpoint.remarks)
    checkpoint.files = [listing.folder / GLOBAL_FILE, *states, *checkpoint.model_files, *checkpoint.module_files]
    if missing := next((file for file in checkpoint.files if not file.is_file()), None):
        raise CheckpointError(f"{missing}: the file is missing")
    return checkpoint


def _join_module(checkpoint: Checkpoint, listing: Listing, stamp: dict[str, Any]) -> None:
    if checkpoint.ep:
        experts.join_files(checkpoint)
    if checkpoint.pp:
        names = set(stamp.get(MODULE_FILES, ()))
        files = {number: file for number, file in listing.layers.items() if file.name in names}
        if absent := names - {file.name for file in files.values()}:
            raise CheckpointError(f"{checkpoint.folder / min(absent)}: the file is missing")
        checkpoint.tied_layers, checkpoint.group_origins = stamp["tied_layers"], stamp["group_origins"]
        pipeline.read_stages(checkpoint)
        pipeline.join_layers(checkpoint, pipeline.read_layers(files))
        pipeline.join_schedulers(checkpoint)


def _add_other_states(checkpoint: Checkpoint, keys: list[Key]) -> None:
    """They may hold the optimizer's own objects, and so they stay where ZeRO-0 pickled them."""
    rank_state = read_zero0(checkpoint.model_files[0], checkpoint.header)
    if lost := next((key for key in keys if key not in rank_state.loose), None):
        raise CheckpointError(f"{checkpoint.model_files[0]}: it lacks state {lost[1]!r} of {lost[0]}")
    checkpoint.other_states, checkpoint.numbers = {key: rank_state.loose[key] for key in keys}, rank_state.numbers


def _read(file: Path, shape: tuple[int, ...], remarks: dict[str, Any]) -> torch.Tensor | Scalar:
    if shape and is_small(shape) and (quick := tensor_file.read_small(file, shape)) is not None:
        return quick if quick.ndim else Scalar(quick)
    found = _state(file, shape, remarks)
    if isinstance(found, Scalar):
        return found
    tensor = found.mapped() if isinstance(found, Stored) and not is_small(shape) else loaded(found)
    return tensor.view(shape) if tensor.ndim == 1 else tensor


def _stretches(file: Path, shape: tuple[int, ...], remarks: dict[str, Any]) -> list[AnyTensor]:
    """A count has none."""
    found = _state(file, shape, remarks)
    if isinstance(found, Scalar):
        return []
    if found.ndim != 1 and tuple(found.shape) != shape:
        raise CheckpointError(f"{file}: it holds a tensor of shape {list(found.shape)}, and not {list(shape)}")
    return [flattened(found)]


def _state(file: Path, shape: tuple[int, ...], remarks: dict[str, Any]) -> AnyTensor | Scalar:
    content = pickles.load(file, lazy=True, verify=is_small(shape))
    if not isinstance(content, dict) and getattr(content, "ndim", 0) == 0:
        return Scalar(content)
    tensor = content.get("param") if isinstance(content, dict) else content
    if not isinstance(tensor, AnyTensor) or tensor.numel() != math.prod(shape):
        raise CheckpointError(f"{file}: it does not hold a tensor of the parameter's shape, {list(shape)}")
    if isinstance(content, dict) and len(content) > 1:
        remarks["/".join(file.parts[-3:])] = {key: value for key, value in content.items() if key != "param"}
    return tensor
