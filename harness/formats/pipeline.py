"""A pipeline saves each layer in a file of its own, and each stage its counters and its scheduler in a model file."""

from __future__ import annotations

from collections import OrderedDict
from pathlib import Path
from typing import Any

from harness.errors import CheckpointError
from harness.formats import ties
from harness.formats.contents import Checkpoint
from harness.formats.diffing import trees
from harness.formats.files import pickles
from harness.formats.group_lists import regrouped
from harness.formats.model_file import buffer_names, read_model_file, under_live_names
from harness.formats.stamps import STAMP

TIED = "tied_modules"
Layers = dict[int, tuple[Path, dict[str, Any]]]  # the file and its content, by the layer's number


def read_stages(checkpoint: Checkpoint) -> None:
    for stage, file in enumerate(checkpoint.model_files):
        content = read_model_file(file) if stage else checkpoint.header
        if content["module"] is not None:
            raise CheckpointError(f"{file}: it is not a pipeline's, and {checkpoint.model_files[0].name} is")
        checkpoint.models[stage, 0] = (file, content)


def read_layers(files: dict[int, Path]) -> Layers:
    layers = {number: (file, pickles.load(file, lazy=True)) for number, file in sorted(files.items())}
    for file, content in layers.values():
        if not isinstance(content, dict) or not all(isinstance(key, str) for key in content):
            raise CheckpointError(f"{file}: this is not the file of a pipeline's layer")
    return layers


def join_layers(checkpoint: Checkpoint, layers: Layers) -> None:
    """Gives every stage's model file the whole module. A tied layer has a file for each use, and these must agree."""
    module: Any = OrderedDict()
    module._metadata = {"": {}}
    firsts: dict[str, int] = {}
    for number, (file, content) in layers.items():
        checkpoint.module_files.append(file)
        key = checkpoint.tied_layers.get(number)
        prefix = str(number) if key is None else f"{TIED}.{key}"
        if (first := firsts.setdefault(prefix, number)) != number:
            if differences := trees.differences(prefix, layers[first][1], content):
                raise CheckpointError(
                    f"{file}: its copy of {prefix}.{differences[0].state} differs from {layers[first][0].name}'s. "
                    "The stages keep only what is in tied_weight_attr alike"
                )
            continue
        for name, value in content.items():
            module[f"{prefix}.{name}"], checkpoint.module_sources[f"{prefix}.{name}"] = value, (file, name)
        for path, metadata in getattr(content, "_metadata", {}).items():
            module._metadata[f"{prefix}.{path}".rstrip(".")] = metadata
    stages = [content for _, content in checkpoint.models.values()]
    buffers = sorted({name for stage in stages for name in buffer_names(stage)})
    module = under_live_names(module, set(buffers))
    for stage in stages:
        stage.update(module=module, buffer_names=buffers)
        ties.tie_again(module, ties.second_names(stage))
    if all(STAMP in stage for stage in stages):
        frozen = [name for stage in stages for name in stage[STAMP]["frozen"]]
        checkpoint.header[STAMP] = checkpoint.header[STAMP] | {"frozen": list(dict.fromkeys(frozen))}


def join_schedulers(checkpoint: Checkpoint) -> None:
    """Gives every stage's model file a scheduler of all the groups, in the order of `group_origins`."""
    stages = [content for _, content in checkpoint.models.values()]
    states = [stage.get("lr_scheduler") for stage in stages]
    for stage, state in zip(stages, states, strict=True):
        stage["lr_scheduler"] = regrouped(state, states.__getitem__, checkpoint.group_origins)
