"""The source that reads one state in a rank, and the source that joins what the ranks have read."""

from __future__ import annotations

import re

from harness.commands.repro.facts import Facts
from harness.commands.repro.runs import Run
from harness.commands.repro.source import literal
from harness.commands.repro.witness import WEIGHTS, Mismatch
from harness.scenario import parallelism
from harness.scenario.models import Moe
from harness.state import names

_EXPERT = re.compile(r"(?<=deepspeed_experts\.)\d+")
_BY_COLUMNS = re.compile(r"\.(q|k|v|up|gate)_proj\.(weight|bias)$")
_BY_ROWS = re.compile(r"\.(o|down)_proj\.weight$")
_LINK_ALL_GROUPS = "engine.optimizer._relink_hp_params_optimizer_state()  # or the getter knows only the first group"


class Reading:
    def __init__(self, run: Run, facts: Facts, witness: Mismatch) -> None:
        self.run, self.phase, self.facts, self.witness = run, run.phase, facts, witness
        self.state = literal(witness.state)

    def statements(self) -> list[str]:
        """The body of a function of `engine`, `model`, `optimizer` or `scheduler`."""
        stage = self._stage()
        elsewhere = [f"if engine.stage_id != {stage}:", "    return math.nan  # it is not on this stage"]
        body = self._of_a_parameter() if names.is_parameter(self.witness.owner) else self._of_the_run()
        if self.witness.oracle == "plain" and self.run.scenario.precision == "fp16":
            planted = sum(step <= self.witness.step for step in self.run.scenario.overflow)
            body = [f'assert engine.skipped_steps <= {planted}, "the plain run skips no other step"', *body]
        return body if stage is None else elsewhere + body

    def copies(self, values: str) -> str:
        """Given an expression for what each rank has read: one for a list of the copies of the whole state."""
        phase, name, model = self.phase, self.witness.owner, self.run.scenario.model
        if (stage := self._stage()) is not None:
            return f"{values}[{stage * phase.dp}:{(stage + 1) * phase.dp}]"
        if isinstance(model, Moe) and phase.ep > 1 and (expert := _EXPERT.search(name)):
            return f"{values}[{int(expert[0]) // (model.experts // phase.ep)}::{phase.ep}]"
        if not (self.witness.is_tensor and phase.is_deepspeeds):
            return values
        if parallelism.uses_autoep(self.run.scenario) and phase.ep > 1 and ".experts." in name:
            return f"[torch.cat({values}[:{phase.ep}])]"
        if phase.tp > 1 and (_BY_COLUMNS.search(name) or _BY_ROWS.search(name)):
            return f"[torch.cat({values}[:{phase.tp}], dim={1 if _BY_ROWS.search(name) else 0})]"
        return values

    def first_copy(self, values: str) -> str:
        copies = self.copies(values)
        return copies[1:-1] if copies.startswith("[") else f"{copies}[0]"

    def _of_the_run(self) -> list[str]:
        owner, is_deepspeeds = self.witness.owner, self.phase.is_deepspeeds
        optimizer = "engine.optimizer" if is_deepspeeds else "optimizer"
        if (group := names.group_index(owner)) is not None:
            if (stage := self._stage()) is not None:  # which drops the groups that are empty on it
                group = sum(stage in self._stages_of(members) for members in self.facts.members[:group])
            return [f"return {_entry(f'{optimizer}.param_groups[{group}]', self.witness)}"]
        if owner == names.SCHEDULER:
            is_engines = is_deepspeeds and self.run.scenario.frontend == "deepspeed"
            fields = "engine.lr_scheduler.state_dict()" if is_engines else "scheduler.state_dict()"
            return [f"return {_entry(fields, self.witness)}"]
        holder = {names.LOSS_SCALER: f"{optimizer}.loss_scaler", names.OPTIMIZER: optimizer}.get(owner, "engine")
        return [
            f"return getattr({holder}, {self.state}, None)"
            if self.witness.may_be_absent
            else f"return {holder}.{self.witness.state}"
        ]

    def _of_a_parameter(self) -> list[str]:
        module = "engine.module" if self.phase.is_deepspeeds else "model"
        if self.phase.engine == "ddp" and (self.phase.dp > 1 or self.run.scenario.frontend == "deepspeed"):
            module = "model.module"
        if self.witness.state == names.BUFFER:
            return [f"return {module}.get_buffer({self._local_name()}).clone()"]
        found = [f"parameter = {module}.get_parameter({self._local_name()})"]
        if self._local_name() != "NAME":
            found.insert(0, "# Each rank numbers its own experts from 0.")
        if self.phase.is_deepspeeds:
            return found + self._in_deepspeed()
        return found + in_torch(self.witness, is_sharded=self.phase.engine == "fsdp2")

    def _in_deepspeed(self) -> list[str]:
        witness, precision = self.witness, self.run.scenario.precision
        if witness.state in (names.WORKING, names.FROZEN):
            if self.phase.zero == 3:
                return ["with deepspeed.zero.GatheredParameters(parameter):", "    return parameter.data.clone()"]
            return ["return parameter.data.clone()"]
        if self.phase.zero or (self.run.is_pipeline and precision == "bf16"):
            if witness.state == names.MASTER:
                return ["return deepspeed.utils.safe_get_full_fp32_param(parameter).clone()"]
            absent = [f"if not any({self.state} in own for own in engine.optimizer.state.values()):", "    return None"]
            absent = absent if witness.may_be_absent else []
            if witness.is_tensor:
                got = [f"return deepspeed.utils.safe_get_full_optimizer_state(parameter, {self.state}).clone()"]
                is_first = witness.owner in self.facts.members[0] and not parallelism.has_experts(self.run.scenario)
                return absent + (got if is_first or self.phase.zero not in (1, 2) else [_LINK_ALL_GROUPS, *got])
            return [*absent, f"return max(float(own[{self.state}]) for own in engine.optimizer.state.values() if own)"]
        master = []
        if precision != "fp32":
            master = [
                "halves, masters = sum(engine.optimizer.fp16_groups, []), sum(engine.optimizer.fp32_groups, [])",
                "parameter = dict(zip(halves, masters))[parameter]",
            ]
        return master + in_torch(witness, optimizer="engine.optimizer")

    def _local_name(self) -> str:
        """`MoE` numbers the experts of each rank from 0."""
        name, model = self.witness.owner, self.run.scenario.model
        if not isinstance(model, Moe):
            return "NAME"
        local = _EXPERT.sub(lambda number: str(int(number[0]) % (model.experts // self.phase.ep)), name)
        return "NAME" if local == name else literal(local)

    def _stage(self) -> int | None:
        """The stage of a pipeline on which it is read. None if every rank has it."""
        owner, group = self.witness.owner, names.group_index(self.witness.owner)
        if self.phase.pp == 1 or not (names.is_parameter(owner) or group is not None):
            return None
        stages = self._stages_of([owner] if group is None else self.facts.members[group])
        if self.run.index == self.witness.phase and self.witness.rank is not None:
            stages = stages & {self.phase.layout.coordinates(self.witness.rank).pp} or stages
        return min(stages)

    def _stages_of(self, parameters: list[str]) -> set[int]:
        """A pipeline names a parameter by its layer's number, unless the first and the last layer share it."""
        stages = parallelism.stages_of(self.run.scenario.model, self.phase.pp)
        of_layers = [stage for stage, layers in enumerate(stages) for _ in layers]
        firsts = [name.partition(".")[0] for name in parameters]
        return {of_layers[layer] for first in firsts for layer in ([int(first)] if first.isdigit() else [0, -1])}


def in_torch(witness: Mismatch, is_sharded: bool = False, optimizer: str = "optimizer") -> list[str]:
    """Of `parameter`, which `optimizer` steps."""
    whole = ".full_tensor()" if is_sharded else ""
    if witness.state in WEIGHTS:
        return [f"return parameter.detach(){whole}.clone()"]
    value = _entry(f"{optimizer}.state[parameter]", witness)
    if not witness.may_be_absent:
        return [f"return {value}{whole}.clone()" if witness.is_tensor else f"return float({value})"]
    return [
        f"value = {value}",
        f"return None if value is None else {f'value{whole}' if witness.is_tensor else 'float(value)'}",
    ]


def _entry(mapping: str, witness: Mismatch) -> str:
    """Unless its absence is the defect, a state that is not there is the script's own mistake, and must raise."""
    return (
        f"{mapping}.get({literal(witness.state)})" if witness.may_be_absent else f"{mapping}[{literal(witness.state)}]"
    )
