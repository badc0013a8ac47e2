"""What a script must say of a scenario and only torch can tell."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.lookup import look_up, search_beside
from harness.scenario.models import Custom, Tensors
from harness.scenario.parameters import Parameter, assign_groups
from harness.scenario.schema import Scenario


@dataclass
class Facts:
    parameters: list[Parameter]
    members: list[list[str]]  # the names in each optimizer group
    options: list[dict[str, Any]]  # of each group
    configs: list[dict[str, Any]]  # DeepSpeed's, for each phase
    used: list[int] = field(default_factory=list)  # those of a `tensors` model that its loss depends on
    hf_class: str = ""
    hf_config: dict[str, Any] = field(default_factory=dict)
    columns: list[str] = field(default_factory=list)  # source that draws a Transformers model's inputs and labels
    is_batch_a_tensor: bool = False  # of a custom model
    depends_on_layout: bool = False  # whether its loss does, as with dropout or BatchNorm


def gather(rank: int, scenario: Scenario, folder: Path) -> Facts:
    """Runs in a worker."""
    import torch

    from harness.engines.deepspeed.rank import DeepSpeedRank
    from harness.workload.tasks import Task, describe_parameters

    search_beside(folder)
    phases = [phase.model_copy(update={"zero_init": False}) for phase in scenario.phases]  # it needs the other ranks
    task = Task(scenario.model_copy(update={"phases": phases}), folder)
    model: Any = task.build_model(0)
    parameters = describe_parameters(model)
    facts = Facts(parameters, assign_groups(scenario, parameters), _options(scenario), [])
    for index in range(len(phases) if phases[0].is_deepspeeds else 0):
        engine = DeepSpeedRank(task, index, rank, torch.device("cpu"))
        engine.prepare()
        facts.configs.append(engine.config)
    if isinstance(scenario.model, Tensors):
        facts.used = model.used
    elif isinstance(scenario.model, Custom):
        batch = look_up(scenario.model.batch)(1, scenario.rows)
        facts.is_batch_a_tensor = torch.is_tensor(batch)
        columns = [batch] if facts.is_batch_a_tensor else batch
        facts.depends_on_layout = _depends_on_layout(look_up(scenario.model.build)(), columns)
    elif task.hf:
        _describe_hugging_face(facts, task.hf, scenario.rows)
        whole, columns = task.hf.build().train(), task.hf.rows(scenario.rows, torch.Generator().manual_seed(0))
        facts.depends_on_layout = _depends_on_layout(lambda x, labels: whole(x, labels=labels).loss, columns)
    return facts


def _depends_on_layout(loss_of: Any, columns: Any) -> bool:
    """As a script runs it. The harness turns dropout off, and splits its reference's batch as the run's."""
    import torch

    rows = len(columns[0])
    halves = [slice(0, rows // 2), slice(rows // 2, rows)]
    try:
        with torch.no_grad():
            parts = [loss_of(*(own[half] for own in columns)) * (half.stop - half.start) / rows for half in halves]
            return not torch.allclose(parts[0] + parts[1], loss_of(*columns), rtol=1e-5)
    except Exception:  # as BatchNorm raises on one row
        return True


def _options(scenario: Scenario) -> list[dict[str, Any]]:
    """What one group states, all of its type state, so that none inherits another's as a default."""
    from harness.workload.optimizers import declared_options, full_options

    options = []
    for group in scenario.optimizer:
        alike = [declared_options(scenario, other) for other in scenario.optimizer if other.type == group.type]
        stated = {"lr"}.union(*alike)
        options.append({name: value for name, value in full_options(scenario, group).items() if name in stated})
    return options


def _describe_hugging_face(facts: Facts, hf: Any, rows: int) -> None:
    import torch
    from transformers import AutoConfig

    # The harness turns dropout off, and names the tokens that a tokenizer would.
    as_given = AutoConfig.for_model(**hf.spec.config).to_dict()
    changed = {key: value for key, value in hf.config.to_dict().items() if value != as_given.get(key)}
    facts.hf_class, facts.hf_config = f"AutoModelFor{hf.head.name}", hf.spec.config | changed
    for column in hf.rows(rows, torch.Generator().manual_seed(0)):
        shape = tuple(column.shape)
        is_real = column.is_floating_point()
        facts.columns.append(f"torch.rand({shape})" if is_real else f"torch.randint({int(column.max()) + 1}, {shape})")
