"""The commands in docs/guides/ci.md."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from harness.commands.run import command

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/guides/ci.md").read_text()


@pytest.mark.parametrize("line", re.findall(r"^pytest (.*)", PAGE.partition("```sh")[2].partition("```")[0], re.M))
def test_each_pytest_line_selects_some_scenarios(line, tmp_path):
    arguments = [*shlex.split(line, comments=True), "--collect-only", "-q", "--junitxml", tmp_path / "junit.xml"]
    done = subprocess.run([sys.executable, "-m", "pytest", *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert ".yaml::" in done.stdout


def test_the_command_accepts_the_cluster_lines():
    lines = re.findall(r"-m harness run (.*)", PAGE)
    assert len(lines) == 2
    assert all(command.make_context("run", shlex.split(line)).params["work"] for line in lines)
