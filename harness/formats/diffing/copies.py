"""What one checkpoint holds twice must agree: which copy a loader reads depends on the loader and on its stage."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.deepspeed_names import COUNTERS
from harness.formats.contents import Checkpoint
from harness.formats.diffing import trees
from harness.formats.diffing.side import Side
from harness.formats.diffing.training_state import compare_entry, left_out_frozen
from harness.formats.files import pickles
from harness.formats.files.stand_ins import holds_foreign
from harness.formats.files.stored import CHUNK, AnyTensor, flattened, loaded, same_bytes
from harness.formats.folders import list_files, model_file_name
from harness.formats.model_file import first_names, read_model_file
from harness.formats.pipeline import TIED
from harness.formats.stamps import STAMP
from harness.formats.tensor_parallel import find_map
from harness.formats.universal.layout import GLOBAL_FILE, GROUP_MEMBERS, MODEL_CRCS, SUB_GROUP_MEMBERS, state_file
from harness.formats.universal.writer import global_content, notes_on
from harness.formats.zero.reader import open_native
from harness.results import Comparison, Difference
from harness.state.compare import compare_values, key_differences
from harness.state.names import BUFFER, FROZEN, MASTER, WORKING

_STOCK_REMARKS = ("cat_dim", "param_n_sub_params", "sub_param_shape", "vocab_tensor")  # on how TP splits a state


def check_copies(side: Side) -> Comparison:
    found = [*_replicas(side), *_second_names(side), *_optimizers_in_model_files(side)]
    if not side.is_native:
        found += [*_index(side), *_stock_stages(side), *_zero0_optimizer(side)]
    for difference in found:
        _place(difference, side.folder)
    return Comparison(differences=found)


def _place(difference: Difference, place: Path) -> Difference:
    if difference.kind == "values":
        difference.kind = "copies"
    difference.diagnosis = f"in {place}"
    return difference


def _replicas(side: Side) -> Iterator[Difference]:
    def shared(model: dict[str, Any]) -> dict[str, Any]:
        scheduler = {key: value for key, value in (model.get("lr_scheduler") or {}).items() if not holds_foreign(value)}
        return {key: model.get(key) for key in (*COUNTERS, "dp_world_size", "mp_world_size", "ds_version")} | {
            "lr_scheduler": scheduler,
            "module": {name: None for name in model["module"] if name not in of_experts},
        }

    checkpoint = side.checkpoint
    of_experts = set() if checkpoint.pp else {*checkpoint.module_sources, *checkpoint.stacked}
    first = shared(checkpoint.header)
    for rank, (file, model) in side.models.items():
        yield from trees.differences(file.name, first, shared(model)) if any(rank) else ()
    saved = [
        (file.name, shard["optimizer_state_dict"]) for file, shard in checkpoint.shards.values() if checkpoint.is_flat
    ]
    due = {"clip_grad": checkpoint.clip, "dynamic_loss_scale": getattr(checkpoint.loss_scaler, "dynamic", False)}
    for name, content in saved or [(str(GLOBAL_FILE), checkpoint.index)]:
        yield from trees.differences(name, due, {key: content.get(key, value) for key, value in due.items()})
    for tp_rank in range(checkpoint.tp) if side.is_stock and checkpoint.zero == 3 else ():
        absent = (dp_rank for dp_rank in range(checkpoint.dp) if (tp_rank, dp_rank) not in side.models)
        yield from (Difference(model_file_name(tp_rank, dp_rank), "file", kind="missing") for dp_rank in absent)


def _second_names(side: Side) -> Iterator[Difference]:
    for file, twin in side.second_names.items():
        if not twin.samefile(file):
            yield from trees.differences(twin.name, read_model_file(file), read_model_file(twin))


def _optimizers_in_model_files(side: Side) -> Iterator[Difference]:
    """Where ZeRO-0 saves the optimizer in other files, a model file has the first of them again."""
    for (rank, position), (_, shard) in side.checkpoint.shards.items() if not side.checkpoint.zero else ():
        if position == 0:
            file, model = side.models[rank, 0]
            saved = {key: value for key, value in shard["optimizer_state_dict"].items() if key != STAMP}
            yield from trees.differences(file.name, {"optimizer": saved}, {"optimizer": model["optimizer"]})


def _index(side: Side) -> Iterator[Difference]:
    checkpoint, name = side.checkpoint, str(GLOBAL_FILE)
    if side.is_ours:
        # The step count there is that of any one parameter.
        count = checkpoint.index.get("optimizer_state_dict", {}).get("state", {}).get(0, {}).get("step")
        counts = (side.read(key) for key in checkpoint.entries if key[1] == "step")
        due = global_content(checkpoint, not side.has_both_dialects)
        if side.has_both_dialects and any(not trees.differences(name, count, other) for other in counts):
            due["optimizer_state_dict"]["state"] = {0: {"step": count}}
        stamp = {key: value for key, value in checkpoint.index[STAMP].items() if key != MODEL_CRCS}
        yield from trees.differences(name, due, checkpoint.index | {STAMP: stamp})
    elif inner := checkpoint.index.get("optimizer_state_dict"):
        yield from trees.differences(name, checkpoint.index["param_groups"], inner["param_groups"])
        if SUB_GROUP_MEMBERS in checkpoint.index:  # from 0.20.4 on, ZeRO-1 and 2 read the release from there
            releases = ({"ds_version": own.get("ds_version")} for own in (checkpoint.header, checkpoint.index))
            yield from trees.differences(name, *releases)
    for file, remarks in checkpoint.remarks.items():
        if file.split("/")[1] not in checkpoint.stacked:
            unknown = (key for key in remarks if side.is_ours or key not in _STOCK_REMARKS)
            yield from (Difference(file, str(key), kind="extra") for key in unknown)
    for key in (key for key in checkpoint.entries if key[0] in checkpoint.stacked and key[1] != BUFFER):
        if not (checkpoint.stretches[key]() if key in checkpoint.stretches else not checkpoint.scalar(key)):
            continue  # a count
        found = checkpoint.remarks.get(file := state_file(key), {})
        found = {note: value for note, value in found.items() if side.is_ours or note not in _STOCK_REMARKS}
        yield from trees.differences(file, dict(notes_on(checkpoint, key[0])), found)


def _stock_stages(side: Side) -> Iterator[Difference]:
    """From 0.20.4 on, the stock converter gives each stage's file the buffers and the schedules of all stages."""
    if side.is_stock and side.checkpoint.pp and GROUP_MEMBERS in side.checkpoint.index:
        files = side.checkpoint.model_files
        contents = (pickles.load(file, lazy=True) for file in files)
        first, *others = ({key: content.get(key) for key in ("module", "lr_scheduler")} for content in contents)
        for file, other in zip(files[1:], others, strict=True):
            yield from trees.differences(file.name, first, other)


def _zero0_optimizer(side: Side) -> Iterator[Difference]:
    """At ZeRO-0 the model file has the whole optimizer, and a conversion keeps that file."""
    if side.checkpoint.is_flat or side.checkpoint.ep:  # it has only the first rank's, which no load reads
        return
    files = side.checkpoint.model_files
    inside = open_native(
        replace(list_files(side.folder), models={(rank, None): file for rank, file in enumerate(files)}), False
    )
    found = key_differences(
        side.checkpoint.entries | side.checkpoint.other_states, inside.entries | inside.other_states
    )
    for key in filter(inside.entries.__contains__, side.checkpoint.entries):
        found += compare_entry(key, side.read, inside.read).differences
    yield from found
    yield from trees.differences(files[0].name, side.checkpoint.groups, inside.groups)


def stock_copies(side: Side) -> dict[str, list[Difference]]:
    """The stock converter also writes each buffer and each tied weight as a state. By file, how each differs."""
    found, others = {}, set(side.other_files()) if side.is_stock else set()
    for name, tensor in side.checkpoint.header["module"].items():
        if (file := f"zero/{name}/{MASTER}.pt") in others and isinstance(tensor, AnyTensor):
            content = pickles.load(side.folder / file, lazy=True, verify=True)
            differences = trees.differences(file, {"param": loaded(tensor).float()}, content)
            found[file] = [_place(difference, side.folder) for difference in differences]
    return found


def compare_modules(expected: Side, actual: Side) -> Comparison:
    """The names in the two modules, their ties, and the working weights, which should be the master weights rounded."""
    headers = [side.checkpoint.header for side in (expected, actual)]
    if 3 in (expected.checkpoint.zero, actual.checkpoint.zero):  # whose weights are saved empty, and so are not tied
        names: list[dict[str, Any]] = [dict.fromkeys(header["module"]) for header in headers]
    else:
        names = [first_names(header) for header in headers]
    left_out = {*left_out_frozen(expected, actual), *left_out_frozen(actual, expected)}
    left_out |= _saved_in_one_layout(expected, actual) | _saved_in_one_layout(actual, expected)
    names = [{name: tie for name, tie in own.items() if left_out.isdisjoint((name, tie))} for own in names]
    comparison = Comparison(differences=trees.differences("<module>", *names))
    if all(side.checkpoint.pp and not side.is_stock for side in (expected, actual)):
        layers = (dict.fromkeys(file.name for file in side.checkpoint.module_files) for side in (expected, actual))
        comparison.differences += trees.differences("<layers>", *layers)
    firsts, seconds = _departures(expected, comparison), _departures(actual, comparison)
    for place, (values, difference) in (seconds | firsts).items():
        # Weights that were changed on purpose, in the same way on both sides, are equal.
        if place not in firsts or place not in seconds or not _equal(values, seconds[place][0]):
            comparison.differences.append(difference)
    return comparison


def _saved_in_one_layout(having: Side, lacking: Side) -> set[str]:
    """The names in one module that the other leaves out by design. What they stand for is among the entries."""
    checkpoint, other = having.checkpoint, lacking.checkpoint
    names = set(checkpoint.stacked)
    if lacking.is_stock and (other.ep or other.pp):  # which leaves the files of layers and experts behind
        names |= set(checkpoint.header["module"] if other.pp else checkpoint.module_sources)
    if other.pp and not checkpoint.pp:  # a pipeline has no second name for a tied layer, and may have no file for it
        heads = (*(f"{number}." for number in other.tied_layers), f"{TIED}.")
        names |= {name for name in checkpoint.header["module"] if name.startswith(heads)} - set(other.header["module"])
    return names


def _equal(first: AnyTensor, second: AnyTensor) -> bool:
    return same_bytes([flattened(first)], [flattened(second)], reject_nan=True)


def _departures(side: Side, comparison: Comparison) -> dict[Any, tuple[AnyTensor, Difference]]:
    """The weights in the model files that are not what the checkpoint's own master or frozen weights make them."""
    checkpoint, found = side.checkpoint, {}
    for key in (key for key in checkpoint.entries if key[1] in (MASTER, FROZEN)):
        name, state = key
        copies = list(_weights_named(side, name, state))
        if not copies or all(_is_rounded(checkpoint, key, tensor) for _, _, tensor in copies):
            continue
        whole = side.read(key)
        shard_map = find_map(checkpoint.header.get("universal_checkpoint_info"), name) if checkpoint.tp > 1 else None
        if shard_map and not shard_map.scales_exactly():
            comparison.not_compared.append(f"{name} {WORKING}: TP stores it scaled, which rounds it")
            continue
        for rank, section, tensor in copies:
            due = shard_map.split(whole, rank[0], state) if shard_map else whole.reshape(-1)
            values = loaded(tensor)
            if checkpoint.zero == 3 and section != "module":
                due = due[rank[1] * math.ceil(len(due) / checkpoint.dp) :][: math.ceil(len(due) / checkpoint.dp)]
                values = values.reshape(-1)[: len(due)]  # the rest is padding
            elif section != "module" and name in checkpoint.stacked:  # the first EP rank's
                due = due[: len(due) // checkpoint.ep]
            due = due.view(values.shape) if len(due) == values.numel() else due
            if state == FROZEN:
                differences = trees.compare_bits(key, due, values).differences
            else:
                differences = compare_values((name, WORKING), due.to(values.dtype), values).differences
            for difference in differences:
                found[name, rank, section] = (tensor, _place(difference, getattr(tensor, "file", side.models[rank][0])))
    return found


def _weights_named(side: Side, name: str, state: str) -> Iterator[tuple[tuple[int, int], str, AnyTensor]]:
    """Every copy in the model files, but the one that a native checkpoint's frozen weights were read from."""
    source = "frozen_param_fragments" if side.checkpoint.zero == 3 else "module"
    for rank, (_, model) in side.models.items():
        if side.checkpoint.pp and any(rank):  # every stage has been given the same module
            break
        for section in ("module", "frozen_param_fragments"):
            tensor = (model.get(section) or {}).get(name)
            is_source = side.is_native and state == FROZEN and section == source
            is_placeholder = side.checkpoint.zero == 3 and isinstance(tensor, AnyTensor) and not tensor.numel()
            if isinstance(tensor, AnyTensor) and not is_source and not is_placeholder:
                yield rank, section, tensor


def _is_rounded(checkpoint: Checkpoint, key: tuple[str, str], working: AnyTensor) -> bool:
    """The usual case, in constant memory. False may also mean that it cannot be told in this way."""
    if checkpoint.tp > 1 or key not in checkpoint.stretches or tuple(working.shape) != tuple(checkpoint.shapes[key[0]]):
        return False
    flat, done = flattened(working), 0
    for part in checkpoint.stretches[key]():
        for start in range(0, len(part), CHUNK):
            exact = part[start : start + CHUNK]
            rounded = exact if exact.dtype == flat.dtype else loaded(exact).to(flat.dtype)
            if not same_bytes([rounded], [flat[done : done + len(exact)]]):
                return False
            done += len(exact)
    return done == len(flat)
