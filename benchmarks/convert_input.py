"""Real checkpoints for benchmarks/convert.py and resume.py: AdamW on two ranks.

The parameters are shaped like GPT-2's, or are a Qwen3-MoE's under AutoEP. DeepSpeed cannot convert its `MoE` layer.
"""

from __future__ import annotations

import os
import zlib
from pathlib import Path
from typing import Any

import deepspeed
import torch
from torch import nn

RANKS = 2
SIZES = {  # width, layers, vocabulary
    "1M": (64, 12, 6000),
    "12M": (256, 12, 9000),
    "124M": (768, 12, 50257),
    "10M-deep": (64, 200, 6000),
    "40M-wide": (1024, 1, 25000),
}
EXPERTS = "64-experts"


class _Tensor(nn.Module):
    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.rand(shape))

    def forward(self, loss: torch.Tensor) -> torch.Tensor:
        return loss + self.weight.square().mean()


def build_model(width: int, layers: int, vocabulary: int) -> nn.Module:
    matrices = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    block = [*matrices, *((rows,) for rows, _ in matrices), *[(width,)] * 4]
    shapes = [(vocabulary, width), (1024, width), *block * layers, (width,), (width,)]
    return nn.Sequential(*(_Tensor(*shape) for shape in shapes))


def build_mixture() -> nn.Module:
    """55M parameters, of which 50M are in 8 layers of 64 experts."""
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    sizes = {"hidden_size": 256, "moe_intermediate_size": 128, "num_hidden_layers": 8, "vocab_size": 6000}
    return Qwen3MoeForCausalLM(Qwen3MoeConfig(num_experts=64, num_attention_heads=4, num_key_value_heads=4, **sizes))


def build(rank: int, ranks: int, store: Path, size: str, zero: int, load_universal: bool = False) -> Any:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it is compiled
    address = f"file://{store}"
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False, init_method=address, rank=rank, world_size=ranks)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": zero, "reduce_bucket_size": 10_000_000},
        "checkpoint": {"load_universal": load_universal},
    }
    if size == EXPERTS:
        config["expert_parallel"] = {"enabled": True, "autoep_size": ranks}
        config["optimizer"] = {"type": "AdamW", "params": {"torch_adam": True}}
        return deepspeed.initialize(model=build_mixture(), config=config)[0]
    model = build_model(*SIZES[size])
    return deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]


def save(rank: int, size: str, zero: int, folder: Path) -> None:
    """One rank's part. The checkpoint is `folder`/step."""
    engine = build(rank, RANKS, folder / "store", size, zero)
    tokens = torch.arange(64).view(1, -1) + 64 * rank
    engine.backward(engine(tokens, labels=tokens).loss if size == EXPERTS else engine(torch.zeros(())))
    engine.step()
    engine.save_checkpoint(str(folder), tag="step")
    torch.distributed.barrier()


def digest(engine: Any) -> list[int]:
    """Of this rank's master weights and moments."""
    states = engine.optimizer.optimizer.state.items()
    tensors = [tensor for master, state in states for tensor in (master, state["exp_avg"], state["exp_avg_sq"])]
    return [zlib.crc32(tensor.detach().numpy().data) for tensor in tensors]
