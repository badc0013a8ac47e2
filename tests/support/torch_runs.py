"""A plain PyTorch run that knows nothing of the harness, and the ways in which scripts key its checkpoint."""

import pickle
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import harness

DCP_FIXTURES = Path(__file__).parents[2] / "fixtures" / "dcp"


class Awkward(nn.Module):
    """With a tied weight, a frozen one, one of no dimensions, two buffers and extra state."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.frozen, self.head = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 6, bias=False)
        self.head.weight, self.gain, self.note = self.embed.weight, nn.Parameter(torch.rand(())), {"seed": seed}
        self.frozen.requires_grad_(False)
        self.register_buffer("shift", torch.rand(6))
        self.register_buffer("order", torch.randperm(6))

    def forward(self, rows):
        hidden = self.frozen(self.embed(rows[:, self.order] + self.shift).tanh())
        return (self.gain * self.head(hidden) - rows).square().mean()

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


def rows_of(step):
    return torch.randn(8, 6, generator=torch.Generator().manual_seed(step))


def two_groups(model):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [
        {"params": [parameter for parameter in trained if parameter.ndim == 2], "lr": 0.02, "weight_decay": 0.1},
        {"params": [parameter for parameter in trained if parameter.ndim != 2], "lr": 0.05, "weight_decay": 0.0},
    ]


class Run:
    def __init__(self, seed=0, steps=0, optimizers=lambda groups: [torch.optim.AdamW(groups)]):
        self.model, self.step = Awkward(seed), 0
        self.optimizers = optimizers(two_groups(self.model))
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizers[0], [1, 4], gamma=0.5)
        self.train(steps)

    def train(self, steps):
        for _ in range(steps):
            self.model(rows_of(self.step)).backward()
            for optimizer in self.optimizers:
                optimizer.step()
                optimizer.zero_grad()
            self.scheduler.step()
            self.step += 1
        return self

    def state(self, flattened=False):
        options = StateDictOptions(flatten_optimizer_state_dict=flattened)
        model, optimizer = get_state_dict(self.model, self.optimizers, options=options)
        return {"model": model, "optim": optimizer, "scheduler": self.scheduler.state_dict(), "step": self.step}

    def load(self, folder, keyed=lambda state: state, flattened=False):
        """`keyed` arranges the parts of the template as the folder has them, and returns those same dicts."""
        state = self.state(flattened)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that there is only one process
            dcp.load(keyed(state), checkpoint_id=folder, no_dist=True)
        set_state_dict(self.model, self.optimizers, model_state_dict=state["model"], optim_state_dict=state["optim"])
        self.step = self.scheduler.last_epoch = state["scheduler"]["last_epoch"]
        return self

    def tensors(self):
        """Keyed as `harness.open_checkpoint` keys a DCP folder."""
        found = {(name, "frozen"): own for name, own in self.model.state_dict().items() if torch.is_tensor(own)}
        states = {parameter: own for optimizer in self.optimizers for parameter, own in optimizer.state.items()}
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad:
                found[name, "fp32"] = found.pop((name, "frozen"))
                found |= {(name, key): value for key, value in states.get(parameter, {}).items()}
        return found


def save(state, folder):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save(state, checkpoint_id=folder, no_dist=True)
    return folder


def change_metadata(folder, change):
    metadata = dcp.FileSystemReader(folder).read_metadata()
    change(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def assert_same_tensors(actual, expected):
    assert set(actual) == set(expected)
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


def converted(source, output, **options):
    """Returns the output, and all its warnings as one text."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        harness.convert(source, output, **options)
    return output, "\n".join(str(warning.message) for warning in caught if warning.category is RuntimeWarning)
