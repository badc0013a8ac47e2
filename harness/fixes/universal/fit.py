"""Matches a checkpoint with a live engine, and refuses one that does not fit. Changes nothing."""

from __future__ import annotations

import copy
import functools
from collections import Counter
from collections.abc import Container, Iterable
from typing import Any

import torch

from harness.errors import CheckpointError
from harness.fixes import partitions
from harness.fixes.partitions import Master
from harness.fixes.patching import warn
from harness.fixes.universal import frozen_weights, whole_states
from harness.fixes.universal.model_file import buffers_entry, persistent_buffers, unpickled
from harness.fixes.universal.placement import Placement
from harness.formats.contents import Checkpoint, Scalar
from harness.formats.expert_names import options_of
from harness.formats.files import pickles
from harness.formats.files.stored import loaded
from harness.formats.group_lists import for_groups
from harness.formats.model_file import excludes_frozen, saved_name
from harness.formats.universal.layout import GLOBAL_FILE
from harness.formats.zero.agreement import readable
from harness.formats.zero.partitioned import inner_state
from harness.formats.zero.unpartitioned import zero0_state
from harness.state.compare import compare_values
from harness.state.names import BUFFER, FROZEN, MASTER, OWN_STATES
from harness.state.values import plain

_ADDED_LATER = {"initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "step"}  # by schedulers and kernels
_NOT_STRICT = "To load the rest, pass load_module_strict=False"
_WEIGHTS_ALONE = "To load the weights alone, pass load_optimizer_states=False"


class Fit:
    def __init__(
        self, fix: str, engine: Any, checkpoint: Checkpoint, masters: list[Master], placement: Placement
    ) -> None:
        self.fix, self.engine, self.checkpoint, self.masters = fix, engine, checkpoint, masters
        self.placement = placement
        self.names = {parameter: placement.name_of(name) for name, parameter in engine.module.named_parameters()}
        self.all_names = {
            placement.name_of(name): parameter
            for name, parameter in engine.module.named_parameters(remove_duplicate=False)
        }
        # There, the groups that an optimizer has depend on the layout.
        self.is_regrouped = bool(checkpoint.pp or checkpoint.ep or engine.pipeline_parallelism)
        self.trained = {parameter for master in masters for parameter in master.parameters}
        self.states = checkpoint.state_names()
        self.left_frozen: dict[str, str] = {}  # why each frozen weight that cannot be loaded keeps its values
        self.excluded: set[str] = set()  # the frozen weights that the save was told to leave out
        for name, parameter in self.all_names.items():
            # `exclude_frozen_parameters` overlooks the second name of a tied weight.
            if parameter not in self.trained and self.names[parameter] not in self.states and name in self.states:
                self.names[parameter] = name

    def weights_state(self, name: str) -> str:
        return FROZEN if FROZEN in self.states[name] else MASTER

    def dtype_of(self, name: str, state: str) -> torch.dtype:
        return self.checkpoint.fetcher((name, state), loaded)(0, 1).dtype

    def frozen(self) -> list[Any]:
        """The parameters that the optimizer does not hold, and that can be loaded."""
        left = self.left_frozen.keys() | self.excluded
        return [p for p, name in self.names.items() if self._is_frozen(p) and name not in left]

    def check_weights(self, strict: bool) -> None:
        shapes, is_excluded = self.checkpoint.shapes, excludes_frozen(self.checkpoint)
        for parameter, name in self.names.items():
            shard_map = partitions.shard_map(name, parameter)
            shape = list(shard_map.shape) if shard_map else self.placement.whole_shape(parameter)
            is_frozen = self._is_frozen(parameter)
            if is_frozen and name not in self.states and is_excluded(name):
                self.excluded.add(name)
            elif is_frozen and (reason := self._unloadable(parameter, name)):
                self.left_frozen[name] = reason
            elif name in shapes and list(shapes[name]) != shape:
                difference = f"has the shape {list(shapes[name])} there, and {shape} in the model"
                if strict or not is_frozen:
                    raise self._misfit(f"{name} {difference}" + (f". {_NOT_STRICT}" if is_frozen else ""))
                self.left_frozen[name] = "has another shape for"
            if strict and name not in shapes and parameter in self.trained and 0 not in shape:
                raise self._misfit(f"it has no weights for {name}. {_NOT_STRICT}")
        if len(set(self.names.values())) < len(self.names):
            twice = next(name for name, count in Counter(self.names.values()).items() if count > 1)
            raise self._misfit(f"{twice} is tied there, and is several parameters in the model")
        live, trained = self.all_names.keys(), [name for members in self.checkpoint.members for name in members]
        if strict and (extra := self._unwanted(trained, live)):
            raise self._misfit(f"it has weights for {extra[0]}, which the model does not have. {_NOT_STRICT}")
        aliases = live - set(self.names.values())
        if strict and (apart := [name for name in trained if name in aliases]):
            raise self._misfit(f"{apart[0]} was trained on its own, and is now tied to another. {_NOT_STRICT}")

    def check_rest_of_module(self, strict: bool, saved_module: dict[str, Any]) -> None:
        """DeepSpeed is strict about frozen weights and buffers in its own checkpoints, and not in universal ones."""
        buffers, absent = persistent_buffers(self.engine), []
        for name, buffer in buffers.items():
            key = buffers_entry(self.checkpoint, self.placement.name_of(name))
            if key is None:
                absent.append(name)
                continue
            shape = saved_module[saved_name(name)].shape if key[1] == BUFFER else self.checkpoint.shapes[key[0]]
            if tuple(shape) != buffer.shape:
                raise self._misfit(f"{name} has the shape {list(shape)} there, and {list(buffer.shape)} in the model")
        if not strict or self.checkpoint.kind != "native":
            if absent:
                warn(self.fix, f"{self.checkpoint.folder} has no buffer {', '.join(absent)}, left as it was built")
            return
        absent += [name for p, name in self.names.items() if self._is_frozen(p) and name not in self.states]
        if absent:
            raise self._misfit(f"it has nothing for {absent[0]}. {_NOT_STRICT}")
        shared = (name for name, _ in self.engine.module.named_buffers(remove_duplicate=False))
        live = {*map(self.placement.name_of, shared if self.is_regrouped else buffers), *self.all_names}
        if extra := self._unwanted(self.states, live):
            raise self._misfit(f"it has {extra[0]}, which the model does not have. {_NOT_STRICT}")

    def _unwanted(self, saved: Iterable[str], live: Container[str]) -> list[str]:
        others = (name for name in saved if name not in live and not self.placement.is_elsewhere(name))
        return [name for name in others if not self._is_a_tied_layers_copy(name)]

    def _is_a_tied_layers_copy(self, name: str) -> bool:
        first, read = self.placement.first_use(name), self.checkpoint.read
        if first == name or first not in self.states or set(self.states[first]) != set(self.states[name]):
            return False
        pairs = (((first, state), (name, state)) for state in self.states[name])
        return not any(compare_values(one, read(one), read(other)).differences for one, other in pairs)

    def saved_groups(self) -> dict[int, dict[str, Any]]:
        """Each live group's saved options."""
        if obstacle := whole_states.obstacle(self.engine, self.checkpoint):
            raise CheckpointError(f"{obstacle}. {_WEIGHTS_ALONE}")
        all_saved = self.checkpoint.groups
        if self.checkpoint.unread_options or any(map(pickles.holds_foreign, all_saved)):
            all_saved = [options_of(group) for group in self._groups_with_objects()]
        groups = {live: all_saved[saved] for live, saved in self._matched_groups().items()}
        live_groups = partitions.base_optimizer(self.engine.optimizer).param_groups
        for index, options in groups.items():
            if bool(options.get("use_muon")) != bool(live_groups[index].get("use_muon")):
                raise self._misfit(f"group {index} is Muon's on one side only. {_WEIGHTS_ALONE}")
            # Kernels of one optimizer differ in their switches, but not in their numbers.
            numbers = {name for name, value in live_groups[index].items() if type(value) in (int, float, tuple)}
            if new := sorted(numbers - set(options) - _ADDED_LATER):
                warn(self.fix, f"group {index} was saved without {new[0]!r}, so probably by another optimizer")
            if options.get("moe") or live_groups[index].get("moe"):  # these tell DeepSpeed which ranks share it
                groups[index] = {name: value for name, value in options.items() if name not in ("moe", "name")}
        return groups

    def schedule_order(self) -> list[int]:
        """For each live group, the saved one whose schedule it takes. It asks nothing of the optimizer's state."""
        saved_group_of = {name: index for index, members in enumerate(self.checkpoint.members) for name in members}
        found: dict[int, int] = {}
        for master in partitions.masters(self.engine.optimizer):
            for parameter in master.parameters:
                if (name := self.names.get(parameter, "")) in saved_group_of:
                    found.setdefault(master.group, saved_group_of[name])
        count, last = (
            len(partitions.base_optimizer(self.engine.optimizer).param_groups),
            len(self.checkpoint.groups) - 1,
        )
        return [found.get(group, min(group, last)) for group in range(count)]

    def check_scheduler(self) -> None:
        """torch's schedulers keep each group's rate by its position, and would hand it to another group."""
        order = [saved for _, saved in sorted(self._matched_groups().items())]
        rates = plain((self.checkpoint.header.get("lr_scheduler") or {}).get("base_lrs", []))
        if self.engine.lr_scheduler is None or len(rates) != len(self.checkpoint.groups):
            return
        if [rates[saved] for saved in order] != [rates[saved] for saved in sorted(order)]:
            raise self._misfit(
                f"its groups are now in the order {order}, and the scheduler keeps their rates by position. "
                "Put them back in order, or pass load_lr_scheduler_states=False"
            )

    def first_holder(self, master: Master) -> str:
        """A rank that has only padding still steps it, so it needs the states and the counts of some parameter."""
        held = [fragment.parameter for fragment in master.fragments]
        return self.names[next(filter(partitions.local_size, held or master.parameters))]

    def shared_states(self, master: Master) -> dict[str, Scalar | None]:
        """The states of all that `master` holds: the value of a scalar one, and None for one that has elements."""
        first, others = self.first_holder(master), [self.names[fragment.parameter] for fragment in master.fragments[1:]]
        if other := next((name for name in others if set(self.states[name]) != set(self.states[first])), None):
            raise self._misfit(
                f"{first} and {other} have different states, and ZeRO keeps one set for both. {_WEIGHTS_ALONE}"
            )
        states = {key: self.checkpoint.scalar((first, key)) for key in self.states[first] if key not in OWN_STATES}
        for key, scalar in states.items():
            for other in others:
                if plain(self.checkpoint.scalar((other, key))) != plain(scalar):
                    raise self._misfit(
                        f"{key!r} differs between {first} and {other}, and ZeRO keeps one for both. {_WEIGHTS_ALONE}"
                    )
        return states

    def _groups_with_objects(self) -> list[dict[str, Any]]:
        """These are the user's objects, which DeepSpeed's own loader unpickles in the same way."""
        checkpoint = self.checkpoint
        if checkpoint.kind == "universal":
            return copy.deepcopy(unpickled(checkpoint.folder / GLOBAL_FILE)["param_groups"])
        opened, groups = functools.cache(unpickled), []
        for file, position in map(checkpoint.origin_of, range(len(checkpoint.groups))):
            if checkpoint.zero:
                inner = inner_state(opened(checkpoint.shards[file, 0][0])["optimizer_state_dict"])
            else:
                inner = zero0_state(opened(checkpoint.model_files[file]))
            groups.append(inner["param_groups"][position])
        return copy.deepcopy(groups)

    def _unloadable(self, parameter: Any, name: str) -> str | None:
        if name not in self.states:
            return "has no weights for"
        dtype = self.dtype_of(name, self.weights_state(name))
        is_quantised = hasattr(getattr(parameter, "ds_tensor", None), "ds_quant_scale")
        are_numbers = dtype.is_floating_point and parameter.is_floating_point()
        if is_quantised or not frozen_weights.is_plain(parameter) or not (are_numbers or dtype == parameter.dtype):
            return "may not encode its weights as the model does for"
        return None

    def _is_frozen(self, parameter: Any) -> bool:
        return parameter not in self.trained and partitions.local_size(parameter) > 0

    def _matched_groups(self) -> dict[int, int]:
        """Groups are matched by their members, so their order may change."""
        saved_group_of = {name: index for index, members in enumerate(self.checkpoint.members) for name in members}
        firsts: dict[int, str] = {}
        for master in self.masters:
            for name in (self.names[p] for p in master.parameters if partitions.local_size(p)):
                first = firsts.setdefault(master.group, name)
                if name not in saved_group_of:
                    raise self._misfit(f"{name} was not trained, so it has no optimizer state. {_WEIGHTS_ALONE}")
                if not self._are_alike(saved_group_of[first], saved_group_of[name]):
                    raise self._misfit(
                        f"{first} and {name} were in different groups, and are now both in group {master.group}. "
                        + _WEIGHTS_ALONE
                    )
        # At ZeRO-0 a group whose shards are all empty on this TP rank still has options.
        for master in partitions.masters(self.engine.optimizer):
            if master.parameters and (name := self.names.get(master.parameters[0], "")) in saved_group_of:
                firsts.setdefault(master.group, name)
        return {group: saved_group_of[first] for group, first in firsts.items()}

    def _are_alike(self, first: int, second: int) -> bool:
        """Whether one live group may have members of both of these saved groups."""
        if first == second or not self.is_regrouped:
            return first == second
        return self._descriptions[first] == self._descriptions[second]

    @functools.cached_property
    def _descriptions(self) -> list[Any]:
        state = self.checkpoint.header.get("lr_scheduler")
        return [
            plain([group | {"moe": None, "name": None}, readable(for_groups(state, [index]) or {})])
            for index, group in enumerate(self.checkpoint.groups)
        ]

    def _misfit(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.checkpoint.folder}: {cause}")
