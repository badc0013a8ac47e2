"""The keys under `model`."""

from __future__ import annotations

from typing import Annotated, Literal, get_args

from pydantic import Field

from harness.scenario.values import (
    Count,
    Degree,
    ImportPath,
    Natural,
    RawConfig,
    Section,
    Words,
    one_of,
)

TaskName = Literal["causal-lm", "masked-lm", "seq2seq", "classification", "image-classification"]
MOE_INPUTS, MOE_OUTPUTS = 13, 5


class _Model(Section):
    frozen: Words = []
    """Globs of the parameters that are not trained."""


class Mlp(_Model):
    type: Literal["mlp"] = "mlp"
    sizes: Annotated[list[Count], Field(min_length=2, max_length=1000)] = [13, 24, 17, 5]
    """Widths from the input to the output."""


class Transformer(_Model):
    type: Literal["transformer"]
    hidden: Count = 32
    layers: Degree = 2
    heads: Count = 4
    kv_heads: Count | None = None
    """As many as `heads` if left out."""
    vocab: Count = 47
    tied: bool = False
    """Whether `lm_head` shares its weight with `embed`."""


class Tensors(_Model):
    type: Literal["tensors"]
    shapes: Annotated[list[Annotated[list[Natural], Field(max_length=4)]], Field(min_length=1)]
    """One parameter `tensors.N.weight` of each shape."""
    unused: Words = []
    """Globs of the parameters that the loss does not depend on."""
    tied: bool = False
    """Whether the first parameter is used a second time, as `again.weight`."""
    buffers: bool = False
    """Whether the model keeps a buffer that changes at each step."""


class Moe(_Model):
    type: Literal["moe"]
    experts: Degree = 4
    """In each layer, which is DeepSpeed's `MoE`."""
    top_k: Degree | None = None
    """The experts that each row goes to. 2 if left out, or 1 where there is only one."""
    layers: Degree = 1
    hidden: Count = 11

    @property
    def routes(self) -> int:
        return self.top_k or min(2, self.experts)


class HuggingFace(_Model):
    type: Literal["hf"]
    config: RawConfig | str
    """A Transformers config with `model_type`, or a hub name or a folder. The weights are random."""
    task: Annotated[TaskName, one_of("task", *get_args(TaskName))] = "causal-lm"
    """Which head the model gets, and what it trains on."""
    lora: RawConfig | None = None
    """The keys of PEFT's `LoraConfig`. The base is then the same in every phase, as a pretrained one is."""


class Custom(_Model):
    type: Literal["custom"]
    build: ImportPath
    """`module:function` that returns a module whose `forward(*batch)` is the mean loss."""
    batch: ImportPath
    """`module:function` that takes `(step, size)` and returns a tuple of tensors with `size` rows."""


Model = Mlp | Transformer | Tensors | Moe | HuggingFace | Custom
MODELS: dict[str, type[_Model]] = {
    get_args(model.model_fields["type"].annotation)[0]: model for model in get_args(Model)
}


def has_adapters(model: Model) -> bool:
    return isinstance(model, HuggingFace) and model.lora is not None
