"""`make nightly`'s own logic, with its programs replaced by one that writes down its arguments."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest

from harness.cli import roundtrip

ROOT = Path(__file__).parent.parent
PROGRAM = '#!/bin/sh\necho "${0##*/} $*" >> calls\ntest "$1" != "$FAILING"\n'


def nightly(folder, failing, **environment):
    (folder / "Makefile").symlink_to(ROOT / "Makefile")
    (folder / ".venv" / "bin").mkdir(parents=True)
    for name in ("pyproject.toml", "constraints.txt", ".venv/.ready"):
        (folder / name).touch()
    for name in ("roundtrip", "pytest"):
        (folder / ".venv" / "bin" / name).write_text(PROGRAM)
        (folder / ".venv" / "bin" / name).chmod(0o755)
    environment |= {"PATH": os.environ["PATH"], "FAILING": failing}
    status = subprocess.run(["make", "nightly"], cwd=folder, env=environment, check=False).returncode
    return status, [shlex.split(line) for line in (folder / "calls").read_text().splitlines()]


@pytest.mark.parametrize(("failing", "passed"), [("nothing", 5), ("run", 4), ("versions", 3), ("fuzz", 4)])
def test_every_part_runs_and_any_failure_fails_the_whole(tmp_path, failing, passed):
    status, calls = nightly(tmp_path, failing)
    summary = (tmp_path / "out" / "summary.md").read_text()
    assert len(calls) == 5
    assert (status == 0) == (passed == 5)
    assert (summary.count("| passed |"), summary.count("| FAILED |")) == (passed, 5 - passed)


def test_the_command_accepts_what_the_parts_pass_to_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, calls = nightly(tmp_path, "nothing", DEVICE="cuda", FUZZ_EXAMPLES="7", GITHUB_STEP_SUMMARY="job.md")
    given = {
        name: roundtrip.get_command(None, name).make_context(name, arguments).params
        for program, name, *arguments in calls
        if program == "roundtrip"
    }
    assert (given["run"]["device"], given["run"]["strict"]) == ("cuda", True)
    assert given["run"]["summary_file"] == Path("job.md")
    assert given["fuzz"]["examples"] == 7
    assert "nightly-fuzz" in (tmp_path / "job.md").read_text()
