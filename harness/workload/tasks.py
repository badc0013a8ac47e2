"""A scenario's model together with its data."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import torch
from torch import nn

from harness.lookup import look_up
from harness.scenario import models as specs
from harness.scenario import parallelism, schema
from harness.scenario.parameters import Parameter, declared_parameters, matching
from harness.workload import dropout, models
from harness.workload.experts import MoeModel
from harness.workload.hugging_face import HuggingFaceModel
from harness.workload.layers import LayeredModel
from harness.workload.rows import progressions

Batch = tuple[torch.Tensor, ...]

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_TEACHER_WIDTH = 16
_ADAPTER_SHIFT = 0.02


class Task:
    """Builds the model and gives the batch of each step, the same in every process."""

    def __init__(self, scenario: schema.Scenario, folder: Path) -> None:
        self.scenario = scenario
        self.spec = scenario.model
        self.is_built_in = not isinstance(self.spec, specs.HuggingFace | specs.Custom)
        self.dtype = DTYPES[scenario.precision]
        self.hf = HuggingFaceModel(self.spec, folder) if isinstance(self.spec, specs.HuggingFace) else None

    def build_model(self, phase: int) -> nn.Module:
        """Each phase starts from other weights, so that a load that does nothing cannot match.

        Under adapters, those are what differs. A checkpoint need not hold their base, which a script loads anew.
        """
        has_base = specs.has_adapters(self.spec)
        self._seed(0 if has_base else phase)
        model = self._construct()
        if parallelism.is_layered(self.scenario):
            model = LayeredModel(model, self.spec)
        dropout.zero_rates(model)
        frozen = matching(self.spec.frozen, describe_parameters(model), ("model", "frozen"))
        for parameter in frozen:
            model.get_parameter(parameter.name).requires_grad_(False)
        if has_base and phase:  # PEFT's initialisation may draw on the base and change it, so it too is repeated
            self._seed(phase)
            for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
                weight.data += _ADAPTER_SHIFT * torch.randn_like(weight)
        return model.train()

    def micro_batches(self, step: int, phase: schema.Phase) -> list[list[Batch]]:
        """The global batch of `step` (from 1), split by DP rank and then by accumulation step."""
        # Rounded once, here, so that the engine and the reference read the same numbers.
        batch = [column.to(self.dtype) if column.is_floating_point() else column for column in self._rows(step)]
        size = self.scenario.rows // (phase.dp * phase.accumulate)
        chunks = list(zip(*(column.split(size) for column in batch), strict=True))
        return [chunks[rank :: phase.dp] for rank in range(phase.dp)]

    def loss(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        if self.is_built_in:
            return model(*batch)
        if self.hf:
            return self.hf.loss(model, batch)
        with dropout.WithoutDropout():
            return model(*batch)

    def _seed(self, phase: int) -> None:
        # torch.manual_seed formats a stack trace for each kind of device that is not in use, which takes milliseconds.
        set_seed = torch.manual_seed if torch.cuda.is_initialized() else torch.default_generator.manual_seed
        set_seed(self.scenario.seed * 1000 + phase)

    def _construct(self) -> nn.Module:
        spec = self.spec
        if isinstance(spec, specs.Mlp):
            return models.MlpModel(spec)
        if isinstance(spec, specs.Transformer):
            return models.TransformerModel(spec)
        if isinstance(spec, specs.Moe):
            return MoeModel(spec)
        if isinstance(spec, specs.Tensors):
            unused = matching(spec.unused, declared_parameters(spec) or [], ("model", "unused"))
            return models.TensorsModel(spec, {parameter.name for parameter in unused})
        if isinstance(spec, specs.Custom):
            model = look_up(spec.build)()
            if not isinstance(model, nn.Module):
                raise TypeError(f"{spec.build} returned {type(model).__name__}, not a torch.nn.Module")
            return model
        assert self.hf
        return self.hf.build_with_stacked_experts() if parallelism.uses_autoep(self.scenario) else self.hf.build()

    def _rows(self, step: int) -> Batch:
        spec, rows = self.spec, self.scenario.rows
        seed = (self.scenario.seed + 1) * 1_000_003 + step
        generator = torch.Generator().manual_seed(seed)
        if isinstance(spec, specs.Mlp):
            inputs = torch.randn(rows, spec.sizes[0], generator=generator)
            return inputs, _teacher(inputs, spec.sizes[-1])
        if isinstance(spec, specs.Moe):
            inputs = torch.randn(rows, specs.MOE_INPUTS, generator=generator)
            return inputs, _teacher(inputs, specs.MOE_OUTPUTS)
        if isinstance(spec, specs.Tensors):
            features = torch.randn(rows, sum(map(math.prod, spec.shapes)), generator=generator)
            return features, torch.randn(rows, generator=generator)
        if isinstance(spec, specs.Custom):
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(seed)  # the user's function may draw from the global generator
                return _checked(spec.batch, look_up(spec.batch)(step, rows), rows)
        if isinstance(spec, specs.Transformer):
            return (progressions(rows, spec.vocab, generator),)
        assert self.hf
        return self.hf.rows(rows, generator)


def describe_parameters(model: nn.Module) -> list[Parameter]:
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    earlier = model.earlier_names if isinstance(model, LayeredModel) else {}
    return [
        Parameter(
            name,
            # zero.Init empties a parameter as soon as it is built, and keeps its shape in ds_shape.
            tuple(getattr(parameter, "ds_shape", parameter.shape)),
            tuple(aliases),
            parameter.requires_grad,
            earlier.get(name, ()),
        )
        for parameter, (name, *aliases) in names.items()
    ]


def _teacher(inputs: torch.Tensor, outputs: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    first = torch.randn(inputs.shape[1], _TEACHER_WIDTH, generator=generator, dtype=torch.float64)
    second = torch.randn(_TEACHER_WIDTH, outputs, generator=generator, dtype=torch.float64)
    return (torch.tanh(inputs.double() @ first / math.sqrt(len(first))) @ second / math.sqrt(len(second))).float()


def _checked(function: str, batch: Any, rows: int) -> Batch:
    columns = tuple(batch) if isinstance(batch, tuple | list) else (batch,)
    if not columns or not all(isinstance(column, torch.Tensor) and column.shape[:1] == (rows,) for column in columns):
        raise TypeError(f"{function} must return a tuple of tensors with {rows} rows each")
    return columns
