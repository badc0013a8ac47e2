"""Writes the script for one witness of one scenario. Its templates are in `templates/`."""

from __future__ import annotations

import ast
import functools
import json
import math
import textwrap
from typing import Any, NamedTuple

import jinja2

from harness.commands.repro import configs, pruning, source, wording, wrapping
from harness.commands.repro.companions import import_paths, module_of
from harness.commands.repro.facts import Facts
from harness.commands.repro.optimizers import Optimizers
from harness.commands.repro.reading import Reading, in_torch
from harness.commands.repro.runs import Run, runs_for, steps_between
from harness.commands.repro.witness import Mismatch, Stop, Witness
from harness.optimizers.families.muon import MUON
from harness.scenario import parallelism
from harness.scenario.models import MOE_INPUTS, MOE_OUTPUTS, Tensors
from harness.scenario.schema import Scenario

SCRIPT = "repro.py"
_SECONDS = 600  # for one launch, which may have to compile a kernel

_STANDARD = "concurrent.futures faulthandler math multiprocessing os pickle sys tempfile traceback"
_FROM_STANDARD = {
    "collections": "OrderedDict",
    "concurrent.futures": "ProcessPoolExecutor as_completed",
    "fnmatch": "fnmatchcase",
    "pathlib": "Path",
    "types": "SimpleNamespace",
}
_PACKAGES = [
    "accelerate",
    "deepspeed",
    "numpy",
    "torch",
    "torch.distributed as dist",
    "torch.distributed.checkpoint as dcp",
    "torch.nn.functional as F",
    "transformers",
]
_FROM_PACKAGES = {
    "deepspeed.checkpoint": "ds_to_universal",
    "deepspeed.moe.layer": "MoE",
    "deepspeed.moe.utils": "split_params_into_different_moe_groups_for_optimizer",
    "deepspeed.pipe": "PipelineModule TiedLayerSpec",
    "deepspeed.runtime.zero.muon.muon_optimizer": "MuonWithAuxAdam",
    "deepspeed.runtime.zero.muon.original_muon": "SingleDeviceMuonWithAuxAdam",
    "torch": "nn",
    "torch.distributed.checkpoint": "state_dict",
    "torch.distributed.device_mesh": "init_device_mesh",
    "torch.distributed.fsdp": "MixedPrecisionPolicy fully_shard",
}


class _Reader(NamedTuple):
    name: str
    call: str
    body: tuple[str, ...]


def write(scenario: Scenario, facts: Facts, witness: Witness, title: str) -> dict[str, str]:
    """The script and its configs, by their names."""
    runs = runs_for(scenario, witness)
    modules = sorted(set(map(module_of, import_paths(scenario))) - set(_PACKAGES))
    aliases = {module: module for module in modules}
    body, files = _render(scenario, facts, witness, runs, dict.fromkeys(modules, "_"))
    # A module of the user's may have the name of one of the script's variables, such as `model`.
    taken = {word for node in ast.walk(ast.parse(body)) for word in _words_of(node)} | {"os", "sys", "traceback"}
    clashing = [module for module in modules if module.partition(".")[0] in taken - set(_PACKAGES)]
    aliases |= {module: f"own_{module.replace('.', '_')}" for module in clashing}
    body, files = _render(scenario, facts, witness, runs, aliases)
    own = [module if alias == module else f"{module} as {alias}" for module, alias in aliases.items()]
    about = [source.in_a_docstring(part) for part in (title, wording.claim(scenario, witness)) if part]
    head = _template("head.py.jinja").render(
        about="\n\n".join(textwrap.fill(part, wrapping.WIDTH - 3, break_long_words=False) for part in about),
        standard=_imports(f"{body}\nos, sys, traceback", _STANDARD.split(), _FROM_STANDARD),
        packages=_imports(body, sorted([*_PACKAGES, *own]), _FROM_PACKAGES),
    )
    return {SCRIPT: f"{head.rstrip()}\n\n{body}", **files}


def seconds_for_a_launch(scenario: Scenario, witness: Witness) -> int:
    is_hang = isinstance(witness, Stop) and witness.is_hang
    return math.ceil(scenario.timeout if is_hang else max(scenario.timeout, _SECONDS))


def _imports(body: str, modules: list[str], members: dict[str, str]) -> list[str]:
    """Those that `body` needs, of `modules` as they follow `import`, and of the `members` of other modules."""
    used = pruning.names_in(ast.parse(body))
    lines = [f"import {module}" for module in modules if module.split()[-1].partition(".")[0] in used]
    for module, names in members.items():
        if wanted := [name for name in names.split() if name in used]:
            lines.append(f"from {module} import {', '.join(wanted)}")
    return lines


def _words_of(node: ast.AST) -> list[str]:
    return [word for field in ("id", "arg", "name") if isinstance(word := getattr(node, field, None), str)]


def _render(
    scenario: Scenario, facts: Facts, witness: Witness, runs: list[Run], aliases: dict[str, str]
) -> tuple[str, dict[str, str]]:
    """The script below its imports, and the configs."""

    def named(import_path: str) -> str:
        module = module_of(import_path)
        return f"{aliases.get(module, module)}.{import_path.partition(':')[2]}"

    optimizers, is_deepspeeds = Optimizers(scenario, facts, named), scenario.phases[0].is_deepspeeds
    files: dict[str, str] = {}  # the names by the contents, so that runs share a file where they can
    config_names = {}
    for run in runs if is_deepspeeds else []:
        content = json.dumps(configs.config_of(run, facts, optimizers.is_in_config), indent=2) + "\n"
        config_names[run.index] = files.setdefault(
            content, f"ds_config_{run.index}.json" if files else "ds_config.json"
        )
    shapes = scenario.model.shapes if isinstance(scenario.model, Tensors) else []
    launches = [(run.name, run.phase.ranks) for run in runs]
    for position, run in reversed(list(enumerate(runs, 1))):
        launches[position:position] = [(run.conversion, 1)] if run.is_converted else []
    body = _template("body.py.jinja").render(
        scenario=scenario,
        spec=scenario.model,
        facts=facts,
        witness=witness,
        runs=runs,
        launches=launches,
        optimizers=optimizers,
        configs=config_names,
        named=named,
        call=source.call,
        trainer_arguments=functools.partial(configs.trainer_arguments, facts=facts),
        is_deepspeeds=is_deepspeeds,
        driver_name=scenario.frontend if is_deepspeeds or scenario.frontend != "deepspeed" else "torch",
        is_layered=parallelism.is_layered(scenario),
        has_muon=scenario.uses(MUON),
        dtype={"bf16": "torch.bfloat16", "fp16": "torch.float16"}.get(scenario.precision),
        axes=list(dict.fromkeys(axis for run in runs for axis in run.layout)),
        uses={
            "pipeline": any(run.is_pipeline for run in runs),
            "tp": any(run.phase.tp > 1 for run in runs),
            "ddp": any(run.phase.engine == "ddp" for run in runs),
        },
        moe_sizes=(MOE_INPUTS, MOE_OUTPUTS),
        tensor_sizes=list(map(math.prod, shapes)),
        seconds=seconds_for_a_launch(scenario, witness),
        **_of_the_witness(scenario, facts, witness, runs),
    )
    return wrapping.with_short_lines(pruning.without_unused(body)), {name: content for content, name in files.items()}


def _of_the_witness(scenario: Scenario, facts: Facts, witness: Witness, runs: list[Run]) -> dict[str, Any]:
    if isinstance(witness, Stop):
        return {"is_stop": True, "readers": {}, "expectation": wording.expectation(witness)}
    readings = {run.name: Reading(run, facts, witness) for run in runs if run.read_at is not None}
    taken = [step for step in range(1, witness.step + 1) if step not in scenario.overflow]
    return {
        "is_stop": False,
        "readers": _readers(readings, is_trainers=scenario.frontend == "trainer"),
        "readings": readings,
        "plain_steps": str(taken) if scenario.overflow else steps_between(0, witness.step),
        "plain_reading": _plain_reading(witness),
    }


def _readers(readings: dict[str, Reading], is_trainers: bool) -> dict[str, _Reader]:
    """By the names of the runs that read. They share one function where they can."""
    bodies = {name: tuple(reading.statements()) for name, reading in readings.items()}
    readers = {}
    for run, body in bodies.items():
        name = "read" if len(set(bodies.values())) == 1 else f"read_in_{run}"
        used = pruning.names_in(ast.parse("\n".join(body)))
        arguments = [word for word in ("engine", "model", "optimizer", "scheduler") if word in used]
        readers[run] = _Reader(name, source.call(name, *(["engine", "scheduler"] if is_trainers else arguments)), body)
    return readers


def _plain_reading(witness: Mismatch) -> list[str]:
    return ["return parameter.detach() - before"] if witness.is_change else in_torch(witness)


@functools.cache
def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("harness.commands.repro", "templates"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["literal"] = source.literal
    return environment.get_template(name)
