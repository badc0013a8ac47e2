"""`make nightly`'s own logic, with its programs replaced by one that writes down its arguments."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from harness.cli import roundtrip

ROOT = Path(__file__).parents[2]
PROGRAM = '#!/bin/sh\necho "${0##*/} $*" >> calls\ntest "$1" != "$FAILING"\n'
PIP = '#!/bin/sh\necho "$0 $*" >> installs\n'


def nightly(folder, failing, **environment):
    """The oldest set has an environment of the user's, and the newest a venv in which nothing is installed yet."""
    for name in ("Makefile", "pyproject.toml", "constraints.txt", "constraints-newest.txt"):
        shutil.copy(ROOT / name, folder)
    for venv in (".venv", "mine", ".venv-newest"):
        (folder / venv / "bin").mkdir(parents=True)
        for name, program in (("roundtrip", PROGRAM), ("pytest", PROGRAM), ("pip", PIP)):
            (folder / venv / "bin" / name).write_text(program)
            (folder / venv / "bin" / name).chmod(0o755)
    (folder / ".venv" / ".ready").touch()
    environment |= {"OLDEST_ENV": "mine", "NEWEST_PYTHON": sys.executable}
    environment |= {"PATH": os.environ["PATH"], "FAILING": failing}
    status = subprocess.run(["make", "nightly"], cwd=folder, env=environment, check=False).returncode
    return status, [shlex.split(line) for line in (folder / "calls").read_text().splitlines()]


@pytest.mark.parametrize(("failing", "passed"), [("nothing", 8), ("run", 7), ("versions", 6), ("fuzz", 7), ("-n", 4)])
def test_every_part_runs_and_any_failure_fails_the_whole(tmp_path, failing, passed):
    status, calls = nightly(tmp_path, failing)
    summary = (tmp_path / "out" / "summary.md").read_text()
    assert len(calls) == 8
    assert (status == 0) == (passed == 8)
    assert (summary.count("| passed |"), summary.count("| FAILED |")) == (passed, 8 - passed)


def test_the_command_accepts_what_the_parts_pass_to_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, calls = nightly(
        tmp_path, "nothing", DEVICE="cuda", STRICT="--strict", FUZZ_EXAMPLES="7", GITHUB_STEP_SUMMARY="job.md"
    )
    given = {
        name: roundtrip.get_command(None, name).make_context(name, arguments).params
        for program, name, *arguments in calls
        if program == "roundtrip"
    }
    assert (given["run"]["device"], given["run"]["strict"]) == ("cuda", True)
    assert given["run"]["summary_file"] == Path("job.md")
    assert given["fuzz"]["examples"] == 7
    assert "nightly-fuzz" in (tmp_path / "job.md").read_text()


def test_a_set_is_installed_from_its_constraints_unless_an_environment_is_named(tmp_path):
    status, calls = nightly(tmp_path, "nothing", PARTS="oldest newest")
    assert (status, [call[-1] for call in calls]) == (0, ["out/oldest.xml", "out/newest.xml"])
    installs = (tmp_path / "installs").read_text().splitlines()
    assert len(installs) == 2
    assert all(line.startswith(".venv-newest/") and "-c constraints-newest.txt" in line for line in installs)


def test_hosted_runners_take_every_part_and_no_job_waits_for_a_runner_that_nobody_has(tmp_path):
    jobs = yaml.safe_load((ROOT / ".github" / "workflows" / "nightly.yml").read_text())["jobs"]
    parts = [part for entry in jobs["cpu"]["strategy"]["matrix"]["include"] for part in entry["parts"].split()]
    nightly(tmp_path, "nothing")
    assert parts == re.findall(r"nightly-(\w+)", (tmp_path / "out" / "summary.md").read_text())
    own = [job for job in jobs.values() if "self-hosted" in str(job)]
    assert [job["if"] for job in own] == ["vars.GPU_RUNNER != ''"]
