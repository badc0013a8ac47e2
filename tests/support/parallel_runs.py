"""Experts and pipelines with all that makes them hard to move, in a script that knows nothing of the harness.

What a run holds is read from the module and through DeepSpeed's own getters, and named here by hand.
"""

import re

import torch
import torch.distributed as dist
from plain_training import config
from torch import nn

WIDTH, EXPERTS = 6, 4


class Counting(nn.Linear):
    """Has a buffer and an extra state, which follow its weights and so are its own."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.register_buffer("total", torch.zeros(1))
        self.calls = []

    def forward(self, inputs):
        self.total += self.weight.detach().float().sum()
        self.calls = [float(self.total)]
        return super().forward(inputs).tanh()

    def get_extra_state(self):
        return torch.tensor(self.calls)  # MoE cannot save anything else

    def set_extra_state(self, state):
        self.calls = state.tolist()


class Mixture(nn.Module):
    def __init__(self, ep, seed):
        from deepspeed.moe.layer import MoE

        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH)
        self.mix = MoE(WIDTH, Counting(), EXPERTS, ep, drop_tokens=False, use_rts=False)
        torch.manual_seed(10 * seed + dist.get_rank() % ep)
        for expert in self.mix.deepspeed_moe.experts.deepspeed_experts:
            expert.reset_parameters()
            expert.bias.requires_grad_(False)

    def forward(self, inputs):
        return self.mix(self.first(inputs))[0]


def squared_error(outputs, labels):
    return (outputs.float() - labels.float()).square().mean()


def layers(stages, edges=None):
    """The second stage of two has no bias to train, and so one group fewer. Without stages it is a Sequential."""
    from deepspeed.pipe import PipelineModule, TiedLayerSpec

    def tied():
        return TiedLayerSpec("ends", nn.Linear, WIDTH, WIDTH, bias=False)

    frozen = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
    middle = [nn.Linear(WIDTH, WIDTH), nn.Tanh(), Counting(), frozen, nn.Linear(WIDTH, WIDTH, bias=False)]
    middle[2].bias.requires_grad_(False)
    if not stages:
        ends = tied().build()
        return nn.Sequential(ends, *middle, ends)

    class Divided(PipelineModule):
        def _partition_layers(self, method):
            self.parts = edges or [0, 2, 7][:: 3 - stages]
            self._set_bounds(*self.parts[self.stage_id : self.stage_id + 2])

    return Divided([tied(), *middle, tied()], num_stages=stages, loss_fn=squared_error)


def build(zero, seed=0, ep=0, pp=None, edges=None, group_size=None, kind=torch.optim.NAdam, **sections):
    """With `ep` the mixture, and otherwise the layers."""
    import deepspeed
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split
    from deepspeed.utils import groups

    groups.mpu = None  # an earlier pipeline's
    groups._EXPERT_PARALLEL_GROUP.clear()  # a save names its files after the largest that the process has made
    groups._EXPERT_DATA_PARALLEL_GROUP.clear()
    torch.manual_seed(seed)
    model = Mixture(ep, seed) if ep else layers(pp, edges)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    own = [
        {"name": "vectors", "params": [p for p in trained if p.ndim == 1], "lr": 0.003},
        {"name": "matrices", "params": [p for p in trained if p.ndim == 2], "lr": 0.02},
    ]
    own = split(own, group_size) if ep else own
    optimizer = kind([group for group in own if group["params"]])
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
    settings = config(zero, None, **sections)
    return deepspeed.initialize(model=model, config=settings, optimizer=optimizer, lr_scheduler=schedule)[0]


def step(engine):
    generator = torch.Generator().manual_seed(100 * engine.global_steps + dist.get_rank(engine.data_parallel_group))
    inputs, labels = torch.randn(2, 12, WIDTH, generator=generator).to(engine.get_data_types()[0])
    if engine.pipeline_parallelism:
        engine.train_batch(iter([(inputs, labels)]))
    else:
        engine.backward(squared_error(engine(inputs), labels))
        engine.step()


def held(engine):
    """By (name, state), all that the ranks hold together."""
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    getattr(engine.optimizer, "_relink_hp_params_optimizer_state", lambda: None)()
    own = {(name, "buffer"): buffer.clone() for name, buffer in engine.module.named_buffers()}
    own |= {(name, "calls"): list(m.calls) for name, m in engine.module.named_modules() if isinstance(m, Counting)}
    for name, parameter in engine.module.named_parameters():
        if not parameter.requires_grad:
            own[name, "frozen"] = parameter.detach().clone()
        elif hasattr(parameter, "_hp_mapping"):
            own[name, "fp32"] = safe_get_full_fp32_param(parameter)
            own[name, "exp_avg"] = safe_get_full_optimizer_state(parameter, "exp_avg")
            assert torch.equal(parameter, own[name, "fp32"].to(parameter.dtype))
        else:
            own[name, "fp32"] = parameter.detach().clone()
            own[name, "exp_avg"] = engine.optimizer.state[parameter]["exp_avg"].clone()
    rates = zip(engine.basic_optimizer.param_groups, engine.lr_scheduler.base_lrs, strict=True)
    for group, base in rates:
        assert group["lr"] == base * (1 / (1 + engine.global_steps))
        own["experts" if group.get("moe") else group["name"], "rate"] = group["lr"]
    by_rank = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, {(_global(engine, name), state): value for (name, state), value in own.items()})
    return {key: value for values in reversed(by_rank) for key, value in values.items()}


def _global(engine, name):
    if not engine.has_moe_layers:
        return re.sub(r"^0\.", "tied_modules.ends.", name)
    mix = engine.module.mix
    first = dist.get_rank(mix.deepspeed_moe.ep_group) * mix.num_local_experts
    return re.sub(r"(?<=deepspeed_experts\.)\d+", lambda match: str(first + int(match[0])), name)


def differing(first, second):
    def is_same(key):
        if key not in first or key not in second:
            return False
        return torch.equal(first[key], second[key]) if torch.is_tensor(first[key]) else first[key] == second[key]

    return sorted(key for key in first.keys() | second.keys() if not is_same(key))
