"""The README's examples are real."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text()


def block(language):
    return README.partition(f"```{language}\n")[2].partition("```")[0]


def test_its_scenario_passes(run_scenario):
    keys = yaml.safe_load(block("yaml").replace("1e-3", "0.001"))
    assert run_scenario(**keys).verdict == "passed"


def test_its_failure_is_what_the_command_prints(tmp_path):
    command, *shown = block("console").splitlines()
    arguments = [*shlex.split(command)[2:], "--work", tmp_path]
    done = subprocess.run(
        [sys.executable, "-m", "harness", *arguments], cwd=ROOT, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 1

    def without_rounding(text):
        return re.sub(r"\d\.\d{6,}|\d(\.\d)?e-\d+", "x", text)

    for line in shown:
        assert line == "..." or without_rounding(line) in without_rounding(done.stdout).splitlines()
