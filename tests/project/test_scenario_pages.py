"""The pages on scenarios and on `roundtrip check` say what the code does."""

import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from harness.commands.check.command import command
from harness.scenario import matrix, models, rules, schema, source, vocabulary
from harness.scenario.cases import load_document

ROOT = Path(__file__).parents[2]
SCENARIOS = "".join(
    (ROOT / "docs/reference" / name).read_text() for name in ("scenarios.md", "models.md", "optimizers.md")
)
CHECK = (ROOT / "docs/reference/configs.md").read_text()
EXAMPLES = re.findall(r"```yaml\n(.*?)```", SCENARIOS, re.DOTALL)
COMMANDS = re.findall(r"^roundtrip check (.*)", CHECK, re.MULTILINE)


def cases_of(example):
    return load_document(source.parse_yaml(Path("move.yaml"), example))


def test_the_examples_load():
    names = [case.name for example in EXAMPLES for case in cases_of(example)]
    assert re.search(r"named like `(.*?)`", SCENARIOS)[1] in names


@pytest.mark.nightly
@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_the_examples_hold(session, example):
    session.prepare(cases := cases_of(example))
    assert {session.run(case).verdict for case in cases} <= {"passed", "xfailed"}


def test_every_key_and_limit_is_on_the_page():
    sections = (schema.Scenario, schema.Phase, schema.Group, schema.Expectation, *models.MODELS.values())
    words = [*(key for section in sections for key in section.model_fields), *models.MODELS, *vocabulary.SCHEDULERS]
    assert [word for word in words if f"`{word}`" not in SCENARIOS] == []
    limits = (source.MAX_VALUES, source.MAX_DEPTH, matrix.MAX_CASES, matrix.MAX_TOTAL_VALUES, rules._MAX_ELEMENTS)
    assert [limit for limit in limits if f"| {limit:,} |" not in SCENARIOS] == []


@pytest.mark.parametrize("arguments", COMMANDS, ids=range(len(COMMANDS)))
def test_the_check_examples_give_a_scenario(monkeypatch, arguments):
    monkeypatch.chdir(ROOT)
    done = CliRunner().invoke(command, [*shlex.split(arguments), "--dry-run"], catch_exceptions=False)
    assert len(cases_of(done.output)) == 1


def test_every_option_of_check_is_on_its_page():
    assert [option.opts[0] for option in command.params[1:] if f"| `{option.opts[0]}` |" not in CHECK] == []
