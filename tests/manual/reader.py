"""Follows a page as a reader would: saves its files, makes its edits, and types its commands into a shell."""

import os
import re
import subprocess
import sys
from pathlib import Path

from script_runs import ENVIRONMENT

from .pages import ROOT

# torchrun takes its defaults from these, so each run meets on a free port of this machine.
FREE_PORT = {"PET_RDZV_BACKEND": "c10d", "PET_RDZV_ENDPOINT": "127.0.0.1:0", "PET_LOCAL_ADDR": "127.0.0.1"}
VARYING = re.compile(r"\b\d+(\.\d)?s\b|digest \w{16}|\d\.\d{6,}|\d(\.\d+)?e-\d+")  # times, and what rounding decides
PROGRESS = re.compile(r"^running .+  \d+s: .*\n", re.MULTILINE)  # printed only on a slow or busy machine


def is_shown(shown, printed):
    """Whether the lines were printed, in order. `...` stands for any lines, or within a line for any text."""
    pattern = ""
    for line in VARYING.sub("#", shown).splitlines():
        pattern += r"(?:.*\n)*?" if line.strip() == "..." else ".*".join(map(re.escape, line.split("..."))) + r" *\n"
    return bool(re.fullmatch(pattern, VARYING.sub("#", PROGRESS.sub("", printed))))


class Reader:
    def __init__(self, folder, **variables):
        self.folder, self.last_file = folder, None
        (temporary := folder / "temporary").mkdir()
        self.environment = os.environ | ENVIRONMENT | FREE_PORT | variables
        self.environment |= {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), self.environment["PATH"]]),
            "PYTHONPATH": str(ROOT),
            "TMPDIR": str(temporary),
        }

    def follow(self, blocks):
        for block in blocks:
            if block.file:
                self.save(block.file, block.text)
            elif block.language != "text" and not block.is_scenario:
                ways = {"sh": self.type_lines, "console": self.converse, "python": self.run_python, "diff": self.edit}
                ways[block.language](block.text)

    def save(self, name, text):
        self.last_file = self.folder / name
        self.last_file.parent.mkdir(exist_ok=True)
        self.last_file.write_text(text)

    def edit(self, diff):
        """Of the file that was saved last."""
        text = self.last_file.read_text()
        for hunk in diff.split("@@\n"):
            lines = hunk.splitlines(keepends=True)
            old, new = ("".join(line[1:] for line in lines if line[0] != left_out) for left_out in "+-")
            assert text.count(old) == 1, old
            text = text.replace(old, new)
        self.last_file.write_text(text)

    def run(self, arguments, status=0):
        done = subprocess.run(
            arguments, cwd=self.folder, env=self.environment, capture_output=True, text=True, timeout=1800
        )
        assert done.returncode == status, f"{arguments[-1]}\n{done.stdout[-4000:]}\n{done.stderr[-6000:]}"
        return done.stdout

    def type(self, command):
        """A command must succeed, unless a comment beside it gives another status."""
        stated = re.search(r"# exits with (\d)", command)
        return self.run(["bash", "-c", command], int(stated[1]) if stated else 0)

    def type_lines(self, text):
        for command in text.replace("\\\n", "").splitlines():
            self.type(command)

    def converse(self, text):
        before, *exchanges = re.split(r"^\$ ", text.replace("\\\n", ""), flags=re.MULTILINE)
        assert not before
        for command, _, shown in (exchange.partition("\n") for exchange in exchanges):
            has_failed = re.search(r"^failed ", shown, re.MULTILINE)
            printed = self.run(["bash", "-c", command], 1) if has_failed else self.type(command)
            assert is_shown(shown, printed), f"{command} printed:\n{printed}"

    def run_python(self, text):
        self.run([sys.executable, "-c", text])
