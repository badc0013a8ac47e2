"""Each of torch's traps comes from the script's habit, and not from the scenario or the harness."""

from pathlib import Path

import pytest
import yaml
from verdict_asserts import assert_passes

FOLDER = Path(__file__).parents[2] / "scenarios/regressions/torch"
CORPUS = {file.stem: yaml.safe_load(file.read_text()) for file in sorted(FOLDER.glob("*.yaml"))}


@pytest.mark.nightly
@pytest.mark.parametrize("name", [name for name, keys in CORPUS.items() if "setup" in keys])
def test_it_passes_without_the_habit(run_scenario, name):
    keys = {key: value for key, value in CORPUS[name].items() if key not in ("setup", "expect")}
    assert_passes(run_scenario(FOLDER, **keys))
