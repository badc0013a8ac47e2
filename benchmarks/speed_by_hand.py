"""One phase of a round trip as one writes it without the harness: `torchrun ... speed_by_hand.py save|resume FOLDER`.

The model, the optimizer and the steps are those of the scenario in speed.py. It compiles nothing and checks nothing.
"""

import os
import sys

import deepspeed
import torch
from torch import nn

STEPS, ROWS = 3, 12


def main(phase: str, folder: str) -> None:
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo")
    hidden = [layer for a, b in ((13, 24), (24, 17)) for layer in (nn.Linear(a, b), nn.LayerNorm(b), nn.GELU())]
    model = nn.Sequential(*hidden, nn.Linear(17, 5))
    config = {
        "train_micro_batch_size_per_gpu": ROWS,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "torch_adam": True}},
        "gradient_clipping": 0.05,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 300, "allgather_bucket_size": 2000},
        "checkpoint": {"load_universal": phase == "resume"},
    }
    engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
    if phase == "resume" and engine.load_checkpoint(folder)[0] is None:
        sys.exit("nothing was loaded")
    for _ in range(STEPS):
        engine.backward(nn.functional.mse_loss(engine(torch.randn(ROWS, 13)), torch.randn(ROWS, 5)))
        engine.step()
    if phase == "save":
        engine.save_checkpoint(folder, tag="saved")
    torch.distributed.barrier()
    os._exit(0)  # gloo often aborts in its teardown


if __name__ == "__main__":
    main(*sys.argv[1:])
