"""The built-in models. Each one's `forward(*batch)` is the mean loss.

They are smooth: at a kink such as ReLU's, rounding alone can switch a gradient on or off.
"""

from __future__ import annotations

import itertools
import math
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional

from harness.scenario import models as specs


class MlpModel(nn.Module):
    def __init__(self, spec: specs.Mlp) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(*widths) for widths in itertools.pairwise(spec.sizes))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for width in spec.sizes[1:-1])

    def forward(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        for index, layer in enumerate(self.layers):
            inputs = layer(inputs)
            if index < len(self.norms):
                inputs = functional.gelu(self.norms[index](inputs))
        return squared_error(inputs, targets)


class TransformerModel(nn.Module):
    def __init__(self, spec: specs.Transformer) -> None:
        super().__init__()
        # AutoTP reads these names to split along head boundaries.
        self.config = SimpleNamespace(
            hidden_size=spec.hidden, num_attention_heads=spec.heads, num_key_value_heads=spec.kv_heads or spec.heads
        )
        self.embed = nn.Embedding(spec.vocab, spec.hidden)
        nn.init.normal_(self.embed.weight, std=spec.hidden**-0.5)
        self.layers = nn.ModuleList(_Block(spec) for _ in range(spec.layers))
        self.norm = nn.LayerNorm(spec.hidden)
        self.lm_head = nn.Linear(spec.hidden, spec.vocab, bias=False)
        if spec.tied:
            self.lm_head.weight = self.embed.weight

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        stream = self.embed(tokens[:, :-1])
        for layer in self.layers:
            stream = layer(stream)
        return next_token_loss(self.lm_head(self.norm(stream)), tokens)


TRANSFORMER_TP = {
    "use_default_specs": False,
    "layer_specs": [
        {"patterns": [r".*\.(q|k|v|up)_proj\.weight$"], "partition_type": "column"},
        {"patterns": [r".*\.(o|down)_proj\.weight$"], "partition_type": "row"},
    ],
}


class _Block(nn.Module):
    def __init__(self, spec: specs.Transformer) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(spec.hidden)
        self.attention = _Attention(spec)
        self.mlp_norm = nn.LayerNorm(spec.hidden)
        self.mlp = FeedForward(spec.hidden)

    def forward(self, stream: torch.Tensor) -> torch.Tensor:
        stream = stream + self.attention(self.attention_norm(stream))
        return stream + self.mlp(self.mlp_norm(stream))


class _Attention(nn.Module):
    def __init__(self, spec: specs.Transformer) -> None:
        super().__init__()
        self.width = spec.hidden // spec.heads
        self.queries_per_key = spec.heads // (spec.kv_heads or spec.heads)
        self.q_proj = nn.Linear(spec.hidden, spec.hidden)
        self.k_proj = nn.Linear(spec.hidden, spec.hidden // self.queries_per_key)
        self.v_proj = nn.Linear(spec.hidden, spec.hidden // self.queries_per_key)
        self.o_proj = nn.Linear(spec.hidden, spec.hidden)

    def forward(self, stream: torch.Tensor) -> torch.Tensor:
        queries = self._heads(self.q_proj(stream), self.queries_per_key)
        keys, values = self._heads(self.k_proj(stream), 1), self._heads(self.v_proj(stream), 1)
        length = stream.shape[1]
        future = torch.ones(length, length, dtype=torch.bool, device=stream.device).triu(1)
        weights = (queries @ keys.mT / math.sqrt(self.width)).masked_fill(future, -math.inf).softmax(-1)
        return self.o_proj((weights @ values).permute(0, 3, 1, 2, 4).flatten(2))

    def _heads(self, projected: torch.Tensor, per_key: int) -> torch.Tensor:
        # Under TP a rank has only some of the heads, and perhaps none.
        rows, length, size = projected.shape
        return projected.view(rows, length, size // (per_key * self.width), per_key, self.width).permute(0, 2, 3, 1, 4)


class FeedForward(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.up_proj = nn.Linear(hidden, 2 * hidden)
        self.down_proj = nn.Linear(2 * hidden, hidden)

    def forward(self, stream: torch.Tensor) -> torch.Tensor:
        return self.down_proj(functional.gelu(self.up_proj(stream)))


class TensorsModel(nn.Module):
    """Parameters of any shapes. Each reads its own random features, so no gradient is of low rank."""

    def __init__(self, spec: specs.Tensors, unused: set[str]) -> None:
        super().__init__()
        self.tensors = nn.ModuleList(_FeatureReader(shape) for shape in spec.shapes)
        self.used = [index for index in range(len(spec.shapes)) if f"tensors.{index}.weight" not in unused]
        self.edges = [0, *itertools.accumulate(map(math.prod, spec.shapes))]
        self.again = _FeatureReader(spec.shapes[0]) if spec.tied else None
        if self.again is not None:
            self.again.weight = self.tensors.get_parameter("0.weight")
        self.register_buffer("calls", torch.zeros(1, dtype=torch.int64) if spec.buffers else None)

    def forward(self, features: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        readings = [self.tensors[n](features[:, self.edges[n] : self.edges[n + 1]]) for n in self.used]
        output = torch.stack(readings).sum(0)
        if self.again is not None and 0 in self.used:
            output = output + self.again(features[:, : self.edges[1]].square()) / 4
        if isinstance(self.calls, torch.Tensor):
            self.calls += 1
        return squared_error(output, targets)


class _FeatureReader(nn.Module):
    def __init__(self, shape: list[int]) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(shape) / math.sqrt(max(1, math.prod(shape))))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return torch.tanh(features @ self.weight.reshape(features.shape[1]))


def squared_error(outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return (widened(outputs) - widened(targets)).square().mean()


def next_token_loss(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(widened(logits).flatten(0, 1), tokens[:, 1:].flatten())


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
