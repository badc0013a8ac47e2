"""A built-in model as the list of layers that a pipeline divides."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

from harness.scenario import models as specs
from harness.scenario.parallelism import layers_of
from harness.workload import models


class Layer(NamedTuple):
    module: nn.Module
    tied_as: str | None = None
    call: Callable[[nn.Module, torch.Tensor], torch.Tensor] | None = None  # if not the module's own


class LayeredModel(nn.Module):
    """Its names are a pipeline's: a layer's number, as in `nn.Sequential`, or a tied layer's key in `tied_modules`."""

    def __init__(self, model: nn.Module, spec: specs.Model) -> None:
        super().__init__()
        self.reads_tokens = isinstance(spec, specs.Transformer)
        if self.reads_tokens:
            self.config = model.config
        self.sequence = [Layer(_as_layer(model, name)) for name in layers_of(spec)]
        self.tied_modules = nn.ModuleDict()
        if isinstance(spec, specs.Transformer) and spec.tied:
            tied = self.tied_modules["embed"] = _TiedEmbedding(model.get_parameter("embed.weight"))
            self.sequence[0], self.sequence[-1] = Layer(tied, "embed"), Layer(tied, "embed", _as_head)
        for number, layer in enumerate(self.sequence):
            if not layer.tied_as:
                self.add_module(str(number), layer.module)
        earlier = list(model.named_parameters(remove_duplicate=False))
        self.earlier_names = {
            name: tuple(own for own, other in earlier if other is parameter)
            for name, parameter in self.named_parameters()
        }

    def forward(self, *batch: torch.Tensor) -> torch.Tensor:
        stream, labels = self.inputs_and_labels(batch)
        for layer in self.sequence:
            stream = layer.call(layer.module, stream) if layer.call else layer.module(stream)
        return self.loss(stream, labels)

    def inputs_and_labels(self, batch: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, torch.Tensor]:
        return (batch[0][:, :-1], batch[0]) if self.reads_tokens else (batch[0], batch[1])

    def loss(self, outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return models.next_token_loss(outputs, labels) if self.reads_tokens else models.squared_error(outputs, labels)


def _as_layer(model: nn.Module, name: str) -> nn.Module:
    module = model.get_submodule(name)
    if name.startswith("norms."):
        return nn.Sequential(OrderedDict(norm=module, gelu=nn.GELU()))
    if name in ("embed", "lm_head"):  # by these words an engine keeps them from Muon
        return nn.Sequential(OrderedDict({name: module}))
    return module


class _TiedEmbedding(nn.Module):
    """The head goes through `forward` too, since that is where an engine gathers a sharded weight."""

    def __init__(self, weight: nn.Parameter) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, inputs: torch.Tensor, as_head: bool = False) -> torch.Tensor:
        return functional.linear(inputs, self.weight) if as_head else functional.embedding(inputs, self.weight)


def _as_head(embedding: nn.Module, stream: torch.Tensor) -> torch.Tensor:
    return embedding(stream, as_head=True)
