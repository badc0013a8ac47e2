"""A Transformers model with random weights, for one task, and PEFT's adapters around it."""

from __future__ import annotations

import contextlib
import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from harness.scenario.models import HuggingFace
from harness.scenario.parallel_rules import check_autoep_model
from harness.scenario.problems import Problem
from harness.scenario.vocabulary import unknown
from harness.workload import dropout, rows
from harness.workload.blame import blamed_on
from harness.workload.experts import StackedExperts, routed_layers
from harness.workload.smoothing import Smoothly


class _Head(NamedTuple):
    name: str  # as in Transformers' AutoModelFor...
    models: str  # its table of the configs that have this head
    peft_task: str | None = None
    inputs: str = "input_ids"


_HEADS = {
    "causal-lm": _Head("CausalLM", "MODEL_FOR_CAUSAL_LM_MAPPING", "CAUSAL_LM"),
    "masked-lm": _Head("MaskedLM", "MODEL_FOR_MASKED_LM_MAPPING"),
    "seq2seq": _Head("Seq2SeqLM", "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING", "SEQ_2_SEQ_LM"),
    "classification": _Head("SequenceClassification", "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING", "SEQ_CLS"),
    "image-classification": _Head(
        "ImageClassification", "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING", None, "pixel_values"
    ),
}


class HuggingFaceModel:
    def __init__(self, spec: HuggingFace, folder: Path) -> None:
        self.spec, self.head = spec, _HEADS[spec.task]
        self.config = _read_config(spec.config, folder)
        self._require_head()
        dropout.zero_named_rates(self.config)
        self.config.name_or_path = ""  # or PEFT asks the hub about it at every save
        # Transformers would take this off the config as it builds the first model.
        self.recomputes = vars(self.config).pop("gradient_checkpointing", False)
        if spec.task in ("seq2seq", "classification"):
            _name_missing_tokens(self.config.get_text_config())

    def build(self) -> nn.Module:
        import transformers

        automatic = getattr(transformers, f"AutoModelFor{self.head.name}")
        model = automatic.from_config(self.config, dtype=torch.float32, attn_implementation="eager")
        if self.recomputes and model.supports_gradient_checkpointing:  # a layer must be repeated as it first ran
            enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
            enable({"use_reentrant": False, "context_fn": _when_first_run_and_repeated})
        return model if self.spec.lora is None else self._with_adapters(model, self.spec.lora)

    def build_with_stacked_experts(self) -> nn.Module:
        self._require_plain_routing()
        model = self.build()
        blocks = {name: module for name, module in model.named_modules() if hasattr(module, "experts")}
        if not blocks:
            raise Problem(("model", "config"), "no layer of this model has experts")
        for name, block in blocks.items():
            if not hasattr(block.experts, "gate_up_proj"):
                raise Problem(("model", "config"), "AutoEP needs Transformers 5, which stacks the experts' weights")
            self._block_class = type(block)
            model.set_submodule(name, StackedExperts(block))
        return model

    def put_back_blocks(self, model: Any) -> None:
        """Makes Transformers' own model of one with stacked experts."""
        for name, layer in routed_layers(model).items():
            assert isinstance(layer, StackedExperts)
            with torch.device("meta"):
                block = self._block_class(model.config)
            model.set_submodule(name, layer.as_in_transformers(block))

    def _require_plain_routing(self) -> None:
        check_autoep_model(self.config.model_type)
        if self.config.output_router_logits:
            cause = "the auxiliary loss depends on the layout, so under AutoEP output_router_logits must be false"
            raise Problem(("model", "config"), cause)
        if self.config.hidden_act != "silu":
            raise Problem(("model", "config"), f"AutoEP's experts use silu, and hidden_act is {self.config.hidden_act}")

    def _with_adapters(self, base: nn.Module, given: dict[str, Any]) -> nn.Module:
        import peft

        known = [field.name for field in dataclasses.fields(peft.LoraConfig) if field.init]
        for key in given:
            if key not in known:
                raise Problem(("model", "lora", key), unknown("key", key, known))
        with blamed_on("model", "lora"):
            return peft.get_peft_model(base, peft.LoraConfig(**{"task_type": self.head.peft_task, **given}))

    def rows(self, count: int, generator: torch.Generator) -> tuple[torch.Tensor, ...]:
        return rows.BY_TASK[self.spec.task](self.config, count, generator)

    def loss(self, model: nn.Module, batch: tuple[torch.Tensor, ...]) -> torch.Tensor:
        inputs, labels = batch
        arguments: dict[str, Any] = {self.head.inputs: inputs, "labels": labels}
        if self.spec.task in ("causal-lm", "seq2seq"):
            arguments["use_cache"] = False
        with Smoothly():
            return model(**arguments).loss

    def _require_head(self) -> None:
        import transformers

        def has(task: str) -> bool:
            return type(self.config) in getattr(transformers, _HEADS[task].models)

        if not has(self.spec.task):
            others = " or ".join(f"'task: {task}'" for task in _HEADS if has(task))
            advice = f"use {others}" if others else "build it in a function of your own, with 'type: custom'"
            cause = f"Transformers has no {self.spec.task} model of the type {self.config.model_type}; {advice}"
            raise Problem(("model", "task"), cause)


def _read_config(source: dict[str, Any] | str, folder: Path) -> Any:
    from transformers import AutoConfig

    if not isinstance(source, dict):
        return AutoConfig.from_pretrained(folder / source if (folder / source).exists() else source)
    if "model_type" not in source:
        raise ValueError("the config needs a 'model_type', such as llama")
    return AutoConfig.for_model(**source)


def _name_missing_tokens(config: Any) -> None:
    """A script takes these from its tokenizer. Without them a decoder cannot start, or find where a row ends."""
    if getattr(config, "pad_token_id", None) is None:
        config.pad_token_id = 0
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = config.pad_token_id


def _when_first_run_and_repeated() -> tuple[Any, Any]:
    return contextlib.nullcontext(), Smoothly()
