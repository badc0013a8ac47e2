"""Which parameters a model has, and which group each belongs to."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from fnmatch import fnmatchcase

from harness.optimizers import family_of
from harness.scenario.models import MOE_INPUTS, MOE_OUTPUTS, Mlp, Model, Moe, Tensors, Transformer
from harness.scenario.problems import Problem
from harness.scenario.schema import Scenario
from harness.scenario.source import KeyPath
from harness.scenario.vocabulary import brief, suggestion


@dataclass(frozen=True)
class Parameter:
    name: str
    shape: tuple[int, ...]
    aliases: tuple[str, ...] = ()  # a tied parameter's other names
    trainable: bool = True
    earlier_names: tuple[str, ...] = ()  # those that the scenario knows it by, if a pipeline has renamed it

    def matches(self, glob: str) -> bool:
        if glob.lower() in ("matrices", "vectors"):
            return (len(self.shape) >= 2) == (glob.lower() == "matrices")
        return any(fnmatchcase(name, glob) for name in self.earlier_names or (self.name, *self.aliases))


def declared_parameters(model: Model) -> list[Parameter] | None:
    """A built-in model's parameters, known without building it. None for the other models."""
    if isinstance(model, Mlp):
        layers = list(itertools.pairwise(model.sizes))
        linears = [_layer(f"layers.{n}", width, inputs) for n, (inputs, width) in enumerate(layers)]
        norms = [_layer(f"norms.{n}", width) for n, (_, width) in enumerate(layers[:-1])]
        return list(itertools.chain(*linears, *norms))
    if isinstance(model, Transformer):
        return _transformer(model)
    if isinstance(model, Moe):
        return _moe(model)
    if isinstance(model, Tensors):
        return [
            Parameter(f"tensors.{n}.weight", tuple(shape), ("again.weight",) if model.tied and n == 0 else ())
            for n, shape in enumerate(model.shapes)
        ]
    return None


def _layer(name: str, *shape: int) -> list[Parameter]:
    return [Parameter(f"{name}.weight", shape), Parameter(f"{name}.bias", shape[:1])]


def _transformer(model: Transformer) -> list[Parameter]:
    hidden = model.hidden
    keys = hidden // model.heads * (model.kv_heads or model.heads)
    block = {
        "attention_norm": (hidden,),
        "attention.q_proj": (hidden, hidden),
        "attention.k_proj": (keys, hidden),
        "attention.v_proj": (keys, hidden),
        "attention.o_proj": (hidden, hidden),
        "mlp_norm": (hidden,),
        "mlp.up_proj": (2 * hidden, hidden),
        "mlp.down_proj": (hidden, 2 * hidden),
    }
    parameters = [Parameter("embed.weight", (model.vocab, hidden), ("lm_head.weight",) if model.tied else ())]
    for n, (name, shape) in itertools.product(range(model.layers), block.items()):
        parameters += _layer(f"layers.{n}.{name}", *shape)
    head = [] if model.tied else [Parameter("lm_head.weight", (model.vocab, hidden))]
    return [*parameters, *_layer("norm", hidden), *head]


def _moe(model: Moe) -> list[Parameter]:
    hidden = model.hidden
    parameters = _layer("first", hidden, MOE_INPUTS)
    for n in range(model.layers):
        parameters += _layer(f"layers.{n}.norm", hidden)
        parameters.append(Parameter(f"layers.{n}.moe.deepspeed_moe.gate.wg.weight", (model.experts, hidden)))
        for index in range(model.experts):
            expert = f"layers.{n}.moe.deepspeed_moe.experts.deepspeed_experts.{index}"
            parameters += _layer(f"{expert}.up_proj", 2 * hidden, hidden)
            parameters += _layer(f"{expert}.down_proj", hidden, 2 * hidden)
    return parameters + _layer("last", MOE_OUTPUTS, hidden)


def matching(globs: list[str], parameters: list[Parameter], keys: KeyPath) -> list[Parameter]:
    """The parameters that any of `globs` matches. A glob that matches none is a mistake."""
    for index, glob in enumerate(globs):
        if not any(parameter.matches(glob) for parameter in parameters):
            advice = suggestion(glob, ["matrices", "vectors", *(parameter.name for parameter in parameters)])
            raise Problem((*keys, index), f"{brief(glob)} matches no parameter; {advice}")
    return [parameter for parameter in parameters if any(map(parameter.matches, globs))]


def assign_groups(scenario: Scenario, parameters: list[Parameter]) -> list[list[str]]:
    """The names in each optimizer group, in the model's order. Frozen parameters are in none.

    A group that would have members if none were frozen may have none.
    """
    frozen = set(matching(scenario.model.frozen, parameters, ("model", "frozen")))
    frozen |= {parameter for parameter in parameters if not parameter.trainable}
    if frozen.issuperset(parameters):
        raise Problem(("model", "frozen"), "every parameter is frozen, so there is nothing to train")
    members: dict[int, list[str]] = {}
    left = parameters
    for index, group in sorted(enumerate(scenario.optimizer), key=lambda entry: entry[1].params is None):
        keys = ("optimizer", index, "params")
        wanted = set(left if group.params is None else matching(group.params, parameters, keys))
        matched = [parameter for parameter in left if parameter in wanted]
        taken = [parameter for parameter in matched if parameter not in frozen]
        is_frozen = bool(matched) and not taken
        if not is_frozen and all(0 in parameter.shape for parameter in taken):
            raise Problem(keys, "nothing is left for this group: what it matches is empty or in another group")
        if family_of(group.type).needs_matrices and (vector := next((p for p in taken if len(p.shape) < 2), None)):
            raise Problem(
                keys, f"{group.type} needs matrices, and {vector.name} is not one; use 'params: matrices' here"
            )
        members[index] = [parameter.name for parameter in taken]
        left = [parameter for parameter in left if parameter not in wanted]
    if left := [parameter for parameter in left if parameter not in frozen]:
        raise Problem(
            ("optimizer",), f"no group takes {left[0].name}; add a group without 'params', or list it in model.frozen"
        )
    return [members[index] for index in sorted(members)]


def frozen_groups(scenario: Scenario, parameters: list[Parameter]) -> list[int]:
    return [index for index, members in enumerate(assign_groups(scenario, parameters)) if not members]
