"""`roundtrip init`, and the JSON Schema that it writes."""

import json
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
from click.testing import CliRunner

from harness.commands.init.command import command
from harness.errors import InputError
from harness.scenario.cases import find_files
from harness.scenario.json_schema import json_schema, json_schema_text
from harness.scenario.source import parse_yaml, read_yaml

ROOT = Path(__file__).parents[2]
GOOD = "optimizer: {type: adamw}\nphases: {zero: 2, dp: 2}\n"


def init(folder):
    return CliRunner().invoke(command, [str(folder)], catch_exceptions=False).output


@pytest.fixture(scope="module")
def validator():
    jsonschema.Draft202012Validator.check_schema(json_schema())
    return jsonschema.Draft202012Validator(json_schema())


@pytest.mark.nightly
def test_the_starter_passes_under_xdist(tmp_path):
    init(tmp_path)
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-n", "2"], cwd=tmp_path, capture_output=True, text=True, timeout=1800
    )
    assert done.returncode == 0, done.stdout
    assert "3 passed in" in done.stdout


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / "scenarios").mkdir()
    (tmp_path / "conftest.py").write_text("mine")
    (tmp_path / "scenarios" / "move.yaml").symlink_to(tmp_path / "elsewhere")
    said = init(tmp_path)
    assert (tmp_path / "conftest.py").read_text() == "mine"
    assert not (tmp_path / "elsewhere").exists()
    assert (tmp_path / "scenarios" / "restart.yaml").is_file()
    assert 'pytest_plugins = ["harness.plugin"]' in said
    assert "wrote" not in init(tmp_path)


def test_a_file_in_the_folders_place_is_a_clear_error(tmp_path):
    (tmp_path / "scenarios").write_text("mine")
    with pytest.raises(InputError, match="scenarios is not a folder"):
        init(tmp_path)


def test_the_published_schema_is_current():
    published = (ROOT / "docs" / "scenario.schema.json").read_text()
    assert published == json_schema_text(), "run: python -m harness.scenario.json_schema > docs/scenario.schema.json"


def test_the_schema_beside_the_starter_accepts_it_and_every_scenario_here(tmp_path):
    init(tmp_path)
    written = jsonschema.Draft202012Validator(json.loads((tmp_path / "scenarios/scenario.schema.json").read_text()))
    files = find_files([tmp_path, ROOT / "scenarios"])
    assert [str(path) for path in files if not written.is_valid(read_yaml(path).data)] == []


@pytest.mark.parametrize(
    "text",
    [
        GOOD + "deepspeed: ds.json\nmodel: Transformer\nprecision: BF16\nclip:\n",
        GOOD + "scheduler: {type: warmuplr, warmup_max_lr: auto}\nfixes: muon-clip, universal",
        GOOD + "expect: {check: restore, unless: universal}\nmarks: nightly",
        "optimizer: [{type: 'my:Lion', beta: 1}, {type: AdamW, params: vectors}]\nphases: [{zero: 1, dp: 1}]",
        "phases: {dp: 2}\nmatrix: {optimizer: [{type: sgd}], phases.zero: [1, 2]}",
    ],
)
def test_the_schema_accepts_what_people_write(validator, text):
    validator.validate(parse_yaml(Path(), text).data)


@pytest.mark.parametrize(
    "name",
    ["unknown-key", "unknown-phase-key", "unknown-model-key", "unknown-optimizer", "unknown-fix", "stage-out-of-range"],
)
def test_the_schema_refuses_mistakes(validator, name):
    assert not validator.is_valid(read_yaml(ROOT / "fixtures" / "invalid" / f"{name}.yaml").data)
