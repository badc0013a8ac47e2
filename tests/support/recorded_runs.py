"""Runs of a script as `verify` records them: a save after step 3, and steps 4 to 6 taken twice."""

import copy

import torch

from harness.commands.verify.judgement import judge
from harness.commands.verify.recording import RankRecording, Recording
from harness.drivers.script import digests
from harness.drivers.script.journal import START, Joined, RankStart, Update
from harness.engines.torch.capture import TorchCapture
from harness.results import Result
from harness.state.records import RecordWriter

CPU, PYTHON = "CPU generator", "Python generator"


def model_and_optimizer():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(5, 3)).square().sum().backward()
    optimizer.step()
    return model, optimizer


def tensor(digest):
    return {"elements": 4, "digest": str(digest), "has_nan": False}


def update(step, rank, ranks):
    samples = [f"sample {6 * step + own}" for own in range(rank, 6, ranks)]
    return Update(
        step,
        weights=f"before {step}",
        rates=[1 - step / 20],
        generators_before={CPU: f"{rank} {step - 1}", PYTHON: "unused"},
        generators_after={CPU: f"{rank} {step}", PYTHON: "unused"},
        inputs=[" ".join(samples)],
        samples=samples,
        sample_shapes=[[3]],
        losses=[1 / step],
        state={"w": {"fp32": tensor(step)}, "<scheduler>": {"last_epoch": step}},
    )


def record(folder, first_step, ranks=2, change=lambda rank, model, optimizer: None):
    folder.mkdir()
    recording = Recording(folder, [], ["last.pt"])
    for rank in range(ranks):
        model, optimizer = model_and_optimizer()
        with torch.no_grad():
            change(rank, model, optimizer)
        state = TorchCapture(rank, {"": model}, [optimizer]).state()
        RecordWriter(folder, rank).finish(START, state)
        joined = Joined(rank, ranks, "PyTorch", f"PyTorch DP{ranks}", "cpu", {}, [])
        updates = [update(step, rank, ranks) for step in range(first_step, 7)]
        recording.ranks.append(RankRecording(joined, RankStart(3, digests.of_state(state), [], True, []), updates))
    return recording


def verdict(first, resumed, again=None):
    result = Result("train.py", layouts=[first.layout, resumed.layout], command=["python", "train.py"])
    judge(result, first, resumed, lambda: again or copy.deepcopy(resumed))
    return result
