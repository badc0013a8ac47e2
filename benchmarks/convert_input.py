"""Real checkpoints for benchmarks/convert.py and resume.py: AdamW on two ranks, over parameters shaped like GPT-2's."""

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


def build(rank: int, ranks: int, store: Path, size: str, zero: int, load_universal: bool = False) -> Any:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it is compiled
    address = f"file://{store}"
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False, init_method=address, rank=rank, world_size=ranks)
    model = build_model(*SIZES[size])
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": zero, "reduce_bucket_size": 10_000_000},
        "checkpoint": {"load_universal": load_universal},
    }
    return deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]


def save(rank: int, size: str, zero: int, folder: Path) -> None:
    """One rank's part. The checkpoint is `folder`/step."""
    engine = build(rank, RANKS, folder / "store", size, zero)
    engine.backward(engine(torch.zeros(())))
    engine.step()
    engine.save_checkpoint(str(folder), tag="step")
    torch.distributed.barrier()


def digest(engine: Any) -> list[int]:
    """Of this rank's master weights and moments."""
    states = engine.optimizer.optimizer.state.items()
    tensors = [tensor for master, state in states for tensor in (master, state["exp_avg"], state["exp_avg_sq"])]
    return [zlib.crc32(tensor.detach().numpy().data) for tensor in tensors]
