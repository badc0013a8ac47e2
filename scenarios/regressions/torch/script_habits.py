"""Things that scripts do around torch's checkpoints, each as a scenario's `setup`. They look harmless, and are not."""

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as dicts
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.nn.parallel import DistributedDataParallel


def _wrap(holder, name, wrapper):
    original = getattr(holder, name)
    setattr(holder, name, lambda *arguments, **keywords: wrapper(original, *arguments, **keywords))


def _each_new(kind, action):
    def init(original, made, *arguments, **keywords):
        original(made, *arguments, **keywords)
        action(made)

    _wrap(kind, "__init__", init)


def warms_up_before_the_load(phase, rank):
    """A backward pass and `zero_grad(set_to_none=False)` leave gradients of zero."""

    def with_gradients(original, model, optimizer):
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        return original(model, optimizer)

    if phase:
        _wrap(dicts, "get_state_dict", with_gradients)


def saves_before_the_first_step(phase, rank):
    models = []
    _each_new(DistributedDataParallel, models.append)

    def take_state(optimizer):
        if optimizer.param_groups[0]["params"][0] is next(models[0].parameters()):
            dicts.get_state_dict(models[0], optimizer)

    _each_new(torch.optim.AdamW, take_state)


def thaws_after_the_load(phase, rank):
    def frozen(original, model, optimizer):
        next(model.parameters()).requires_grad_(False)
        return original(model, optimizer)

    def thawed(original, model, *arguments, **keywords):
        original(model, *arguments, **keywords)
        model.requires_grad_(True)

    if phase:
        _wrap(dicts, "get_state_dict", frozen)
        _wrap(dicts, "set_state_dict", thawed)


def allows_a_partial_load(phase, rank):
    """The template is as `get_state_dict` gives it, and the load skips what the save lacks."""
    states = {}

    def remembering(original, *arguments):
        model_state, optimizer_state = original(*arguments)
        states.update(optimizer_state["state"])
        return model_state, optimizer_state

    def partly(original, state, **keywords):
        state["optim"]["state"].update(states)
        original(state, planner=dcp.DefaultLoadPlanner(allow_partial_load=True), **keywords)

    if phase:
        _wrap(dicts, "get_state_dict", remembering)
        _wrap(dcp, "load", partly)


def keeps_parameters_in_bf16(phase, rank):
    def init(original, wrapper, model, **keywords):
        original(wrapper, model.bfloat16(), **keywords)

    _wrap(DistributedDataParallel, "__init__", init)


def loads_into_the_optimizers_own_dict(phase, rank):
    if phase:
        dicts.get_state_dict = lambda model, optimizer: (dicts.get_model_state_dict(model), optimizer.state_dict())


def builds_the_optimizer_first(phase, rank):
    """It then holds the parameters that `fully_shard` has replaced."""
    replaced = {}

    def sharding(original, own, parameter, *arguments, **keywords):
        original(own, parameter, *arguments, **keywords)
        replaced[own.sharded_param] = parameter

    def building(original, optimizer, parameters, **keywords):
        original(optimizer, [replaced.get(own, own) for own in parameters], **keywords)

    _wrap(FSDPParam, "__init__", sharding)
    _wrap(torch.optim.AdamW, "__init__", building)


def saves_with_the_default_planner(phase, rank):
    _wrap(dcp, "save", lambda original, state, checkpoint_id, **_: original(state, checkpoint_id=checkpoint_id))


def hands_dcp_the_scheduler(phase, rank):
    """As a `Stateful`, which DCP saves and loads by itself."""
    schedulers = []
    _each_new(torch.optim.lr_scheduler.MultiStepLR, schedulers.append)

    def load(original, state, **keywords):
        original({"scheduler": schedulers[0]}, **keywords)
        original(state, **keywords)

    _wrap(dcp, "load", load)


class _Normalised(torch.nn.Sequential):
    def forward(self, inputs):
        return super().forward(inputs).square().mean()


def model_with_batch_norm():
    return _Normalised(torch.nn.Linear(6, 8), torch.nn.BatchNorm1d(8), torch.nn.Tanh(), torch.nn.Linear(8, 1))


def batch(step, size):
    return (torch.randn(size, 6),)
