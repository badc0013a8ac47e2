"""Gives DeepSpeed a list of layers as a pipeline."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from harness.workload.layers import Layer, LayeredModel


def as_pipeline(model: LayeredModel, stages: int) -> Any:
    from deepspeed.pipe import PipelineModule

    specs = list(map(_spec, model.sequence))
    return PipelineModule(specs, num_stages=stages, loss_fn=model.loss, partition_method="uniform")


def _spec(layer: Layer) -> Any:
    from deepspeed.pipe import TiedLayerSpec

    if layer.tied_as is None:
        return layer.module
    weight = layer.module.weight
    if not weight.requires_grad:
        vars(weight)["_hp_grad"] = None  # in bf16 the engine reads it, and sets it only on what it trains
    return TiedLayerSpec(layer.tied_as, type(layer.module), weight, forward_fn=layer.call)


def train_batch(
    engine: Any, model: LayeredModel, batches: Iterable[Any], loss_of: Callable[[Any, Any], torch.Tensor]
) -> None:
    """Only the last stage computes a loss. Every rank is told the step's, and that is what `loss_of` is shown."""
    batches = list(batches)
    loss = engine.train_batch(map(model.inputs_and_labels, batches))
    for batch in batches:
        loss_of(functools.partial(_reported, loss), batch)


def _reported(loss: torch.Tensor, *batch: torch.Tensor) -> torch.Tensor:
    return loss
