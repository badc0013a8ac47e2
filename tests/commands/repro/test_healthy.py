"""Where nothing is wrong, a script exits 0, whatever it looks for. So its 1 is never of its own making."""

import pytest

from harness.commands.repro import script, trials
from harness.commands.repro.companions import companions
from harness.commands.repro.facts import gather
from harness.commands.repro.search import write_files
from harness.commands.repro.witness import Mismatch
from harness.launch.jobs import Job
from harness.scenario.cases import case_of

pytestmark = pytest.mark.nightly

ADAMW = {"type": "adamw", "lr": 0.01}
GROUPS = [{"params": "vectors", "type": "adamw", "lr": 0.001}, ADAMW]
TRANSFORMER = {"type": "transformer", "hidden": 8, "heads": 2, "layers": 1}
LLAMA = {"model_type": "llama", "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
LLAMA |= {"num_attention_heads": 2, "vocab_size": 23, "attention_dropout": 0.5}
COSINE = {"type": "transformers:get_cosine_schedule_with_warmup", "num_warmup_steps": 1, "num_training_steps": 8}
OWN_MODEL = """
import torch

class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).square().mean()

def build():
    return Net(4, 3)

def batch(step, size):
    return torch.randn(size, 4)
"""

# The parameter to look at, the layouts before and after the resume, and the other keys.
HEALTHY = {
    "zero-init": (
        "layers.0.weight",
        {"zero": 3, "dp": 2, "zero_init": True},
        {"zero": 3, "dp": 3, "accumulate": 2},
        {},
    ),
    "later-group": ("layers.1.weight", {"zero": 1, "dp": 2}, {"zero": 2, "dp": 1}, {"optimizer": GROUPS, "clip": 0.05}),
    "fp16": ("layers.0.weight", {"zero": 0, "dp": 2}, {"zero": 2, "dp": 1}, {"precision": "fp16", "overflow": [2]}),
    "tp": (
        "layers.0.mlp.down_proj.weight",
        {"zero": 1, "dp": 1, "tp": 2},
        {"zero": 2, "dp": 2},
        {"model": TRANSFORMER | {"tied": True}, "scheduler": {"type": "ExponentialLR", "gamma": 0.5}},
    ),
    "pipeline": ("3.lm_head.weight", {"zero": 1, "dp": 1}, {"zero": 1, "dp": 2, "pp": 2}, {"model": TRANSFORMER}),
    "experts": (
        "layers.0.moe.deepspeed_moe.experts.deepspeed_experts.3.up_proj.weight",
        {"zero": 1, "dp": 2, "ep": 2},
        {"zero": 2, "dp": 1},
        {"model": {"type": "moe"}, "optimizer": GROUPS},
    ),
    "llama": ("lm_head.weight", {"zero": 2, "dp": 2}, {"zero": 3, "dp": 1}, {"model": {"type": "hf", "config": LLAMA}}),
    "own-model": (
        "weight",
        {"zero": 0, "dp": 2},
        {"zero": 1, "dp": 1},
        {"model": {"type": "custom", "build": "model:build", "batch": "model:batch"}},
    ),
    "accelerate": (
        "layers.0.weight",
        {"zero": 2, "dp": 2, "accumulate": 2},
        {"zero": 1, "dp": 1},
        {"frontend": "accelerate", "scheduler": COSINE},
    ),
    "trainer": (
        "layers.0.weight",
        {"zero": 2, "dp": 2, "accumulate": 2},
        {"zero": 3, "dp": 1},
        {"frontend": "trainer", "scheduler": {"type": "WarmupLR", "warmup_num_steps": 2, "warmup_max_lr": 0.01}},
    ),
    "torch": (
        "layers.0.weight",
        {"engine": "ddp", "dp": 2, "accumulate": 2},
        {"engine": "fsdp2", "dp": 4, "replicas": 2},
        {"precision": "bf16", "clip": 0.05, "optimizer": GROUPS, "scheduler": COSINE},
    ),
    "torch-under-accelerate": (
        "layers.0.weight",
        {"engine": "fsdp2", "dp": 2},
        {"engine": "fsdp2", "dp": 3, "accumulate": 2},
        {"frontend": "accelerate", "clip": 0.05},
    ),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_script_finds_nothing_in_a_healthy_run(session, tmp_path, name):
    parameter, first, second, keys = HEALTHY[name]
    (tmp_path / "model.py").write_text(OWN_MODEL)
    (case,) = case_of({"optimizer": ADAMW, "phases": [first | {"steps": 3}, second | {"steps": 1}]} | keys)
    scenario = case.scenario
    facts = session.launcher.run(Job("facts", gather, {"scenario": scenario, "folder": tmp_path}, tmp_path, 600)).value
    tolerance = {"fp32": 0.001, "fp16": 0.02, "bf16": 0.05}[scenario.precision]
    witnesses = [
        Mismatch(1, 3, parameter, "exp_avg", "saved", True),
        Mismatch(1, 4, parameter, "exp_avg", "plain", True, tolerance),
        Mismatch(1, 4, parameter, "fp32", "uninterrupted", True, tolerance),
    ]
    if scenario.phases[0].is_deepspeeds and name != "experts":  # whose files are not named as they are
        witnesses.append(Mismatch(0, 3, parameter, "exp_avg_sq", "converted", True))
    for witness in witnesses:
        folder = tmp_path / witness.oracle
        write_files(script.write(scenario, facts, witness, "") | companions(scenario, tmp_path), folder)
        trial = trials.in_a_worker(session.launcher, scenario, folder, scenario.fixes, 600)
        assert trial.status == 0 and trial.verdict[1].startswith("Got: the same"), f"{witness}\n{trial.output}"
