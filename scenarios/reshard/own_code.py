"""A model and an optimizer as a user would write them, for own-code.yaml."""

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv1d(2, 5, 3), nn.BatchNorm1d(5), nn.Tanh(), nn.Dropout(0.5), nn.Flatten())
        self.head = nn.Linear(30, 4)
        self.register_buffer("offset", torch.randn(4))
        self.head.register_buffer("offset", self.offset)  # one buffer under two names
        self.batches_seen = 0

    def get_extra_state(self):
        return {"batches_seen": self.batches_seen}

    def set_extra_state(self, state):
        self.batches_seen = state["batches_seen"]

    def forward(self, signals, labels):
        self.batches_seen += 1
        return nn.functional.cross_entropy(self.head(self.features(signals)) + self.offset, labels)


def wrapped():
    """The wrapper adds a part to each live name that the saved names lack."""
    return checkpoint_wrapper(Classifier(), checkpoint_fn=lambda module, *batch: module(*batch))


def batch(step, size):
    signals = torch.randn(size, 2, 8)
    return signals, signals[:, 0, :4].argmax(1)


class Smoothed(torch.optim.Optimizer):
    """Its state has names that no converter knows, and a count that is a plain int."""

    def __init__(self, params, lr=0.01, memory=0.8):
        super().__init__(params, {"lr": lr, "memory": memory})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                state["visits"] = state.get("visits", 0) + 1
                trend = state.setdefault("trend", torch.zeros_like(weight))
                trend.lerp_(weight.grad, 1 - group["memory"])
                weight.sub_(trend, alpha=group["lr"] / (1 - group["memory"] ** state["visits"]))
