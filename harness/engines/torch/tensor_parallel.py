"""Which of a model's linear layers DTensor splits, and how."""

from __future__ import annotations

from fnmatch import fnmatchcase
from typing import Any

from torch import nn

_COLUMNS, _ROWS = "colwise", "rowwise"
_BUILT_IN = {"*.[qkv]_proj": _COLUMNS, "*.up_proj": _COLUMNS, "*.o_proj": _ROWS, "*.down_proj": _ROWS}


def split_layers(model: nn.Module) -> dict[str, str]:
    """Each one's way, by its name. A Transformers model has a plan of its own."""
    patterns = _BUILT_IN
    if prefix := getattr(model, "base_model_prefix", None):
        config: Any = model.config
        patterns = {f"{prefix}.{name}": way for name, way in (config.base_model_tp_plan or {}).items()}
    return {name: way for name, _ in model.named_modules() for glob, way in patterns.items() if fnmatchcase(name, glob)}


def obstacle(model: Any, degree: int) -> str | None:
    """Why those layers cannot be split among so many ranks with the same results."""
    layers = split_layers(model)
    if not layers:
        return "Transformers has no tp_plan for this model"
    if isinstance(heads := getattr(model.config, "num_key_value_heads", None), int) and heads % degree:
        return f"DTensor would cut a head in two: {heads} KV heads cannot be divided among {degree} TP ranks"
    for name, way in layers.items():
        layer, parent = model.get_submodule(name), name.rpartition(".")[0]
        if way not in (_COLUMNS, _ROWS) or type(layer) is not nn.Linear:
            return f"the model's tp_plan has {way!r} for {name}, and only linear layers can be split here"
        if (width := layer.out_features if way == _COLUMNS else layer.in_features) % degree:
            return f"the {width} features of {name} cannot be divided among {degree} TP ranks"
        for own, _ in model.get_submodule(parent).named_parameters(prefix=parent):
            if own.rpartition(".")[0] not in layers:
                return f"{own} lies between split layers, and each TP rank would have only a part of its gradient"
    return None


def split(model: nn.Module, mesh: Any) -> None:
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    for name, way in split_layers(model).items():
        layer = model.get_submodule(name)
        frozen = [own for own, parameter in layer.named_parameters() if not parameter.requires_grad]
        parallelize_module(layer, mesh, ColwiseParallel() if way == _COLUMNS else RowwiseParallel())
        for own in frozen:  # it makes new parameters, and some releases make them all trainable
            layer.get_parameter(own).requires_grad_(False)
