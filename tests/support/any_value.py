"""Finds every value of a live engine that is saved with it, without the harness's capture, and changes one.

A test copies this file beside its scenario and names the change in `change.json`, for the `setup` function `plant`.
"""

import json
from pathlib import Path

import torch
from torch import nn

HERE = Path(__file__).parent
# As docs/reference/state.md says, these may differ.
FREE = {"foreach", "fused", "capturable"}


class Model(nn.Module):
    """Its sizes need no padding on two ranks, so each element of a partition is a parameter's."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 4)
        self.last.bias.requires_grad_(False)
        self.register_buffer("offset", torch.randn(4))
        self.register_buffer("total", torch.zeros(4))  # differs between ranks, as BatchNorm's statistics do
        self.notes = {"batches": 0}

    def get_extra_state(self):
        return dict(self.notes)

    def set_extra_state(self, state):
        self.notes = dict(state)

    def forward(self, inputs):
        self.notes["batches"] += 1
        self.total += inputs.sum(0)
        return (self.last(self.norm(self.first(inputs)).tanh()) + self.offset - inputs).float().square().mean()


def batch(step, size):
    return (torch.randn(size, 4),)


def sites(engine):
    """By name: a tensor, or a mapping with one of its keys."""
    wrapper = engine.optimizer
    inner = getattr(wrapper, "optimizer", wrapper)
    found = {name: getattr(p, "ds_tensor", p).data for name, p in engine.module.named_parameters()}
    found |= dict(engine.module.named_buffers())
    masters = getattr(wrapper, "fp32_partitioned_groups_flat", None) or [
        tensor for group in inner.param_groups for tensor in group["params"]
    ]
    found |= {f"master {index}": master.data for index, master in enumerate(masters)}
    mappings = {f"state {index}": inner.state.get(master, {}) for index, master in enumerate(masters)}
    mappings |= {f"group {index}": group for index, group in enumerate(inner.param_groups)}
    mappings["extra"] = engine.module.notes
    scaler = getattr(wrapper, "loss_scaler", None) or getattr(wrapper, "loss_scale_config", None)
    holders = [(title, mapping, list(mapping)) for title, mapping in mappings.items()]
    holders.append(("engine", vars(engine), ["global_steps", "skipped_steps", "global_samples"]))
    holders.append(("scheduler", vars(engine.lr_scheduler), list(engine.lr_scheduler.state_dict())))
    holders.append(("wrapper", vars(wrapper), vars(wrapper).keys() & {"clip_grad", "dynamic_loss_scale"}))
    if scaler is not None:
        holders.append(("scaler", vars(scaler), list(vars(scaler)) if engine.fp16_enabled() else ["cur_scale"]))
    for title, mapping, keys in holders:
        for key in sorted(set(keys) - FREE - {"params"}):
            found[f"{title} {key}"] = mapping[key] if isinstance(mapping[key], torch.Tensor) else (mapping, key)
    return found


def change(site, element=0):
    """The smallest change there is of a tensor's element. Returns a function that undoes it."""
    if isinstance(site, torch.Tensor):
        words = site.view(-1).view({2: torch.int16, 4: torch.int32, 8: torch.int64}[site.element_size()])
        words[element % len(words)] += 1
        return lambda: words[element % len(words)].sub_(1)
    mapping, key = site
    true = mapping[key]
    mapping[key] = _other(true)
    return lambda: mapping.update({key: true})


def _other(value):
    if isinstance(value, list | tuple):
        return type(value)([*value[:-1], _other(value[-1])])
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return value + 1
    return (value * (1 - 1e-9) or 1e-12) if isinstance(value, float) else "something else"


def plant(phase, rank):
    from deepspeed import DeepSpeedEngine

    wanted = json.loads((HERE / "change.json").read_text())
    if rank != wanted["rank"] or phase != (wanted["after"] == "load_checkpoint"):
        return
    original = getattr(DeepSpeedEngine, wanted["after"])

    def then_change(engine, *arguments, **keywords):
        returned = original(engine, *arguments, **keywords)
        found = sites(engine)
        name = sorted(found)[wanted["site"] % len(found)]
        change(found[name], wanted["element"])
        (HERE / "changed").write_text(name)
        return returned

    setattr(DeepSpeedEngine, wanted["after"], then_change)
