"""Which part of the whole model this rank has, and what a checkpoint calls it."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

from harness.fixes import coverage, partitions
from harness.formats import expert_names
from harness.formats.pipeline import TIED

_MOE = "deepspeed.moe.layer:MoE"
_AUTOEP = "deepspeed.module_inject.auto_ep_layer:AutoEPMoELayer"


def unknown_to_loader(engine: Any) -> str | None:
    """The answer is the same on every rank."""
    if engine.pipeline_parallelism:
        if engine.grid.get_slice_parallel_world_size() > 1:
            return "a pipeline together with TP"
        if _has_experts_on_some_stage():
            return "a pipeline together with experts"
    elif engine.has_moe_layers:
        if engine.mp_world_size > 1 or engine.sequence_parallel_size > 1:
            return "experts together with tensor or sequence parallelism"
        layers = expert_layers(engine).values()
        if len({layer.ep_size for layer in layers}) > 1:
            return "experts of several EP degrees"
        if len({_is_autoep(layer) for layer in layers}) > 1:
            return "AutoEP beside MoE layers"
    elif engine.mp_world_size > 1 and engine.autotp_size() <= 1:
        return "model parallelism other than AutoTP"
    return coverage.unknown_storage(engine)


def _has_experts_on_some_stage() -> bool:
    """All ranks create the experts' process groups together, or the job would hang."""
    from deepspeed.utils import groups

    return bool(groups._get_expert_parallel_group_dict())


def _is_a(module: Any, known: str) -> bool:
    return any(f"{kind.__module__}:{kind.__qualname__}" == known for kind in type(module).__mro__)


def _is_autoep(layer: Any) -> bool:
    return _is_a(layer, _AUTOEP)


def expert_layers(engine: Any) -> dict[str, Any]:
    """By the start of their parameters' names."""
    modules = engine.module.named_modules() if engine.has_moe_layers else ()
    return {f"{name}.".lstrip("."): own for name, own in modules if _is_a(own, _MOE) or _is_autoep(own)}


def ep_degree(engine: Any) -> int:
    """0 without experts."""
    return next((layer.ep_size for layer in expert_layers(engine).values()), 0)


def ep_rank(engine: Any) -> int:
    from deepspeed.utils import groups

    return groups._get_expert_parallel_rank(f"ep_size_{ep_degree(engine)}")


def tied_layers(engine: Any) -> dict[int, str]:
    """Of the whole pipeline: each one's key, by its number."""
    from deepspeed.pipe import TiedLayerSpec

    specs = engine.module._layer_specs if engine.pipeline_parallelism else ()
    return {number: spec.key for number, spec in enumerate(specs) if isinstance(spec, TiedLayerSpec)}


def unsaved_tied_weights(engine: Any) -> list[str]:
    """This stage's that are in no file. A tied layer gets one only where it is used without a `forward_fn`."""
    ties = tied_layers(engine)
    saved = {key for number, key in ties.items() if engine.module._layer_specs[number].forward_fn is None}
    has_masters = engine.optimizer is not engine.basic_optimizer
    return [
        name
        for name, parameter in engine.module.named_parameters()
        if ties and name.startswith(f"{TIED}.") and name.split(".")[1] not in saved
        if not (has_masters and parameter.requires_grad)
    ]


class Placement:
    def __init__(self, engine: Any, saved: Container[str], saved_ties: dict[int, str]) -> None:
        """`saved` are the names that the checkpoint has."""
        self.module, self.saved = engine.module, saved
        self.is_pipeline, self.layers = engine.pipeline_parallelism, expert_layers(engine)
        self.ep_rank = ep_rank(engine) if self.layers else 0
        self.own_ties = tied_layers(engine)
        self.ties = saved_ties | self.own_ties
        self._stacked = {
            getattr(layer.experts, matrix): layer.num_experts
            for layer in filter(_is_autoep, self.layers.values())
            for matrix in expert_names.MATRICES
        }

    def name_of(self, name: str) -> str:
        """What the checkpoint calls that parameter, buffer or extra state of this rank's module."""
        if (expert := expert_names.parse(name)) and expert.layer in self.layers:
            return expert.numbered(self.ep_rank * self.layers[expert.layer].num_local_experts + expert.number)
        if name in self.saved:
            return name
        return next(filter(self.saved.__contains__, self._other_names(name)), name)

    def _other_names(self, name: str) -> list[str]:
        """A pipeline names a tied layer by its key, and a Sequential by the number of its first use."""
        head, _, rest = name.partition(".")
        if head == TIED:
            key, _, rest = rest.partition(".")
            return [f"{number}.{rest}" for number, own in self.ties.items() if own == key]
        is_tied = not self.is_pipeline and head.isdigit() and int(head) in self.ties
        return [f"{TIED}.{self.ties[int(head)]}.{rest}"] if is_tied else []

    def first_use(self, saved_name: str) -> str:
        """Stock DeepSpeed saves a frozen tied layer under the number of each use. This is the name that is loaded."""
        head, _, rest = saved_name.partition(".")
        key = self.own_ties.get(int(head)) if head.isdigit() else None
        return saved_name if key is None else self.name_of(f"{TIED}.{key}.{rest}")

    def is_elsewhere(self, saved_name: str) -> bool:
        """Whether it is for other ranks to have that, and to say if they have not."""
        if (expert := expert_names.parse(saved_name)) and (layer := self.layers.get(expert.layer)) is not None:
            return expert.number < layer.num_experts and expert.number // layer.num_local_experts != self.ep_rank
        if not self.is_pipeline:
            return False
        head, _, rest = saved_name.partition(".")
        key = self.own_ties.get(int(head)) if head.isdigit() else rest.partition(".")[0]
        if key is not None and (head == TIED or head.isdigit()):
            return key in self.own_ties.values() and key not in self.module.tied_modules
        is_a_layers = head.isdigit() and int(head) < self.module._num_layers
        return is_a_layers and not self.module._local_start <= int(head) < self.module._local_stop

    def whole_shape(self, parameter: Any) -> list[int]:
        shape = list(getattr(parameter, "ds_shape", parameter.shape))
        return [self._stacked[parameter], *shape[1:]] if parameter in self._stacked else shape

    def start_of(self, parameter: Any) -> int:
        """Where this rank's experts begin among the elements of AutoEP's whole tensor."""
        return self.ep_rank * partitions.local_size(parameter) if parameter in self._stacked else 0
