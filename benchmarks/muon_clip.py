"""What muon-clip does to a model that learns, and what the fixes cost for each step. Prints Markdown.

    python benchmarks/muon_clip.py

A small transformer learns the next character of Python's built-in help, on two CPU ranks.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch

import harness.fixes
from harness.engines.deepspeed.platform import join_ranks
from harness.launch.jobs import Job
from harness.launch.launcher import Launcher
from harness.scenario import models as specs
from harness.workload.models import TRANSFORMER_TP, TransformerModel

RANKS, ROWS, LENGTH, TIMEOUT = 2, 16, 32, 3600
MUON_LR, ADAM_LR, CLIP = 0.02, 3e-3, 1.0
LEARNING_WIDTH, TIMING_WIDTH = 64, 192
LEARNING_RUNS = {
    "ZeRO-2, stock": {"stage": 2, "fixes": []},
    "ZeRO-2, muon-clip": {"stage": 2, "fixes": ["muon-clip"]},
    "ZeRO-0, stock": {"stage": 0, "fixes": []},
    "ZeRO-2, stock, 10x Muon's rate": {"stage": 2, "fixes": [], "muon_lr": 10 * MUON_LR},
}
TIMING_RUNS = [  # the fixes that are timed, those that stay on beside them, the layout in words, and the layout
    ("none", "none", "Muon, ZeRO-2 (the noise)", {"stage": 2}),
    ("muon-clip", "none", "Muon, ZeRO-2", {"stage": 2}),
    ("muon-clip", "none", "Muon, ZeRO-3", {"stage": 3}),
    ("muon-tp", "muon-clip", "Muon, ZeRO-2, TP 2", {"stage": 2, "tp": 2}),
    ("all", "none", "AdamW, ZeRO-2", {"stage": 2, "muon_lr": None}),
    ("all", "none", "AdamW, ZeRO-3", {"stage": 3, "muon_lr": None}),
]


def passages() -> tuple[torch.Tensor, torch.Tensor]:
    """Those to train on and those held out, in a fixed random order. None is in both."""
    text = " ".join(" ".join(dict.fromkeys(topics.values())).split()).encode("ascii", "replace")
    rows = torch.tensor(list(text)).unfold(0, LENGTH + 1, LENGTH + 1).unique(dim=0)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    return rows[256:], rows[:256]


def new_engine(width: int, stage: int, tp: int = 1, muon_lr: float | None = MUON_LR) -> Any:
    import deepspeed
    from deepspeed.runtime.zero.muon import original_muon

    original_muon.ns_compute_dtype = lambda *_: torch.float32  # otherwise it depends on the processor
    rates = {"muon_lr": muon_lr, "adam_lr": ADAM_LR} if muon_lr else {}
    config = {
        "train_micro_batch_size_per_gpu": ROWS * tp // RANKS,
        "gradient_clipping": CLIP,
        "optimizer": {"type": "Muon" if muon_lr else "AdamW", "params": {"lr": ADAM_LR, "torch_adam": True, **rates}},
        "zero_optimization": {"stage": stage, "reduce_scatter": stage < 3, "reduce_bucket_size": 1_000_000},
        **({"tensor_parallel": {"autotp_size": tp, "partition_config": TRANSFORMER_TP}} if tp > 1 else {}),
    }
    torch.manual_seed(0)
    model = TransformerModel(
        specs.Transformer(type="transformer", hidden=width, layers=2, heads=4, kv_heads=4, vocab=128)
    )
    return deepspeed.initialize(model=model, model_parameters=list(model.parameters()), config=config)[0]


def step(engine: Any, rows: torch.Tensor) -> None:
    batch = rows[(torch.arange(ROWS) + engine.global_steps * ROWS) % len(rows)]
    engine.backward(engine(batch.chunk(engine.dp_world_size)[engine.global_rank // engine.mp_world_size]))
    engine.step()


def learn(rank: int, store: Path, marks: list[int], fixes: list[str], **layout: Any) -> list[str]:
    join_ranks(rank, RANKS, store, "fp32", TIMEOUT)
    harness.fixes.apply(fixes)
    engine, (rows, held_out), cells, norms = new_engine(LEARNING_WIDTH, **layout), passages(), [], []
    for mark in marks:
        while engine.global_steps < mark:
            step(engine, rows)
            norms.append(engine.get_global_grad_norm())
        with torch.no_grad():
            cells.append(f"{engine(held_out):.3f}")
    return [*cells, "none" if norms[0] is None else f"{statistics.median(map(float, norms)):.2f}"]


def cost(rank: int, store: Path, pairs: int, timed: str, kept: str, **layout: Any) -> list[str]:
    """One engine takes steps with and without the fixes in turn, so that both meet the same machine."""
    join_ranks(rank, RANKS, store, "fp32", TIMEOUT)
    harness.fixes.apply(kept)
    harness.fixes.apply(timed)
    engine, (rows, _) = new_engine(TIMING_WIDTH, **layout), passages()
    for _ in range(3):
        step(engine, rows)
    seconds: dict[bool, list[float]] = {False: [], True: []}
    for pair in range(pairs):
        for is_on in (False, True) if pair % 2 else (True, False):
            (harness.fixes.apply if is_on else harness.fixes.revert)(timed)
            torch.distributed.barrier()
            started = time.perf_counter()
            step(engine, rows)
            seconds[is_on].append(time.perf_counter() - started)
    ratio = statistics.median(on / off for off, on in zip(seconds[False], seconds[True], strict=True))
    return [*(f"{1000 * statistics.median(taken):.1f}" for taken in seconds.values()), f"{ratio:.2f}"]


def on_ranks(launcher: Launcher, function: str, **arguments: Any) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        arguments["store"] = Path(folder, "store")
        name = f"{Path(__file__).stem}:{function}"
        outcome = launcher.run(Job(function, name, arguments, Path(folder), TIMEOUT, RANKS))
    if outcome.crash:
        sys.exit(str(outcome.crash))
    return outcome.value


def print_row(*cells: object, is_heading: bool = False) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    if is_heading:
        print("|---" * len(cells) + "|", flush=True)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=positive, default=200, help="of each run that learns")
    parser.add_argument("--pairs", type=positive, default=30, help="of timed steps, for each layout")
    options = parser.parse_args()
    marks = sorted({options.steps * eighths // 8 for eighths in (0, 1, 2, 4, 8)})
    launcher = Launcher()
    try:
        print(f"Held-out loss in nats for each character. Muon at {MUON_LR}, Adam at {ADAM_LR}, clip {CLIP}.\n")
        print_row("run", *(f"step {mark}" for mark in marks), "median reported norm", is_heading=True)
        for name, run in LEARNING_RUNS.items():
            print_row(name, *on_ranks(launcher, "learn", marks=marks, **run))
        print(f"\nWhole steps of {ROWS * LENGTH} tokens at width {TIMING_WIDTH}: medians of {options.pairs} pairs.\n")
        print_row("fixes", "run", "off, ms", "on, ms", "on / off", is_heading=True)
        for timed, kept, name, layout in TIMING_RUNS:
            print_row(timed, name, *on_ranks(launcher, "cost", pairs=options.pairs, timed=timed, kept=kept, **layout))
    finally:
        launcher.close()


if __name__ == "__main__":
    main()
