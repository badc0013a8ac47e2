"""The reference names everything that the code offers, and the manual's numbers are the code's."""

import inspect
import re
from dataclasses import fields
from types import SimpleNamespace

import click
import pytest
import torch

import harness
from harness import cli, results, strategies
from harness.formats.dcp import keying
from harness.optimizers.torch_step import TorchStep
from harness.scenario import loads, matrix, models, rules, schema, source, vocabulary
from harness.state.snapshot import Snapshot

from .pages import PAGES, ROOT, text_of
from .tables import with_fresh_tables

REFERENCE = "".join(text_of(page) for page in PAGES if page.startswith("docs/reference/"))
CONTEXT = click.Context(cli.roundtrip)
COMMANDS = {name: cli.roundtrip.get_command(CONTEXT, name) for name in cli.roundtrip.list_commands(CONTEXT)}


def missing(words, text):
    """Those that the text does not have in code marks."""
    code = " ".join(re.findall(r"`([^`\n]+)`", text))
    return [word for word in words if not re.search(rf"(?<![\w-]){re.escape(word)}(?![\w-])", code)]


def test_the_tables_of_fixes_and_defects_are_fresh():
    stale = [page for page in PAGES if with_fresh_tables(text_of(page)) != text_of(page)]
    assert stale == [], "run: python -m tests.manual.tables"


def test_every_defect_of_the_corpus_is_in_a_table():
    files = [path.relative_to(ROOT).as_posix() for path in (ROOT / "scenarios/regressions").rglob("*.yaml")]
    assert files
    assert [file for file in files if file not in text_of("docs/reference/defects.md")] == []


def test_the_readme_names_every_command():
    assert missing([f"roundtrip {name}" for name in COMMANDS], text_of("README.md")) == []


@pytest.mark.parametrize("name", COMMANDS)
def test_the_reference_names_every_option(name):
    options = [option for option in COMMANDS[name].params if isinstance(option, click.Option) and not option.hidden]
    assert [option.opts for option in options if missing(option.opts, REFERENCE) == option.opts] == []


def test_commands_in_the_text_have_only_real_options():
    used = re.findall(r"`roundtrip ([a-z]+) ([^`]+)`", "".join(map(text_of, PAGES)))
    assert used
    for name, arguments in used:
        known = {spelling for option in COMMANDS[name].params for spelling in option.opts}
        assert set(re.findall(r"(?<!\S)--?[a-z][\w-]*", arguments)) <= known, (name, arguments)


def test_the_reference_names_every_public_function():
    assert missing([*harness.__all__, *strategies.__all__], text_of("docs/reference/python.md")) == []


def test_the_reference_names_every_argument_of_those():
    text, functions = text_of("docs/reference/python.md"), [getattr(harness, name) for name in harness.__all__]
    for function in filter(inspect.isfunction, functions):
        calls = "".join(re.findall(rf"`harness\.{function.__name__}\(.*?`", text))
        assert missing(inspect.signature(function).parameters, calls) == [], function.__name__


def test_the_reference_names_every_way_to_key_a_dcp_folder():
    assert missing(keying.PRESETS, text_of("docs/reference/dcp.md")) == []


def test_the_reference_names_every_key_and_limit_of_a_scenario():
    text = "".join(text_of(f"docs/reference/{name}.md") for name in ("scenarios", "models", "optimizers"))
    sections = (schema.Scenario, schema.Phase, schema.Group, schema.Expectation, loads.LoadOptions)
    keys = [key for section in (*sections, *models.MODELS.values()) for key in section.model_fields]
    assert missing([*keys, *models.MODELS, *vocabulary.SCHEDULERS], text) == []
    limits = (source.MAX_VALUES, source.MAX_DEPTH, matrix.MAX_CASES, matrix.MAX_TOTAL_VALUES, rules._MAX_ELEMENTS)
    assert [limit for limit in limits if f"| {limit:,} |" not in text] == []


@pytest.mark.parametrize("record", ["Report", "Result", "Check", "Difference", "ElementMap", "Step", "Crash"])
def test_the_reference_names_every_field_of_a_report(record):
    names = [field.name for field in fields(getattr(results, record))]
    assert missing(names, text_of("docs/reference/reports.md")) == []


def adamws_first_step(rate):
    weight = torch.nn.Parameter(torch.tensor([0.5]))
    weight.grad = torch.tensor([0.02])
    optimizer = torch.optim.AdamW([weight], lr=rate, weight_decay=0.01)
    optimizer.step()
    return Snapshot(
        {("w", "fp32"): weight.detach()} | {("w", key): value for key, value in optimizer.state[weight].items()}
    )


def test_the_worked_example_of_a_bound_is_what_the_reference_computes():
    options = {"lr": 0.001, "weight_decay": 0.01, "betas": (0.9, 0.999)}
    step = SimpleNamespace(index=0, type="AdamW", options=options, scheduled=set(), forms={}, build=torch.optim.AdamW)
    step.note_change = lambda prediction: None
    reference = TorchStep(step, {"w": {"fp32": torch.tensor([0.5])}}, {"w": torch.tensor([0.02])})
    right, wrong = adamws_first_step(0.001), adamws_first_step(0.001001)
    assert reference.compare(right).passed
    weight = reference.bounds["w", "fp32"]
    exact, bound = weight.exact.item(), weight.prediction(True).bound.item()
    (difference,) = reference.compare(wrong).differences
    (lost,) = reference.compare(Snapshot(right.values | {("w", "exp_avg_sq"): torch.zeros(1)})).differences
    phrases = [
        f"the new weight is {exact:.10f}",
        f"twice | {weight.storage.item():.2e} |",
        f"of this size | {weight.arithmetic:.2e} |",
        f"other rounding | {max(weight.noises):g} |",
        f"the bound | {bound:.2e} |",
        f"gives {right['w', 'fp32'].item():.10f} is off by {abs(right['w', 'fp32'].item() - exact):.1e}",
        f"gives {difference.actual:.10f}. That is {abs(difference.actual - exact) / difference.bound:.0f} times",
        f"at {lost.expected:.0e}, and its bound is {lost.bound:.0e}",
    ]
    text = " ".join(text_of("docs/explanation/bounds.md").split())
    assert [phrase for phrase in phrases if phrase not in text] == []
