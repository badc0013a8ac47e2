"""Runs a script: quickly in a worker, with or without fixes, or as its reader will, in a new interpreter."""

from __future__ import annotations

import contextlib
import os
import runpy
import signal
import subprocess
import sys
import traceback
from pathlib import Path
from typing import Any, NamedTuple

from harness.commands.repro.script import SCRIPT
from harness.launch.jobs import Job, tail
from harness.launch.launcher import Launcher
from harness.runner.case_run import slow_imports
from harness.scenario.schema import Scenario

MENDED, DEFECT, SOMETHING_ELSE = 0, 1, 2


class Trial(NamedTuple):
    status: int
    output: str

    @property
    def verdict(self) -> list[str]:
        """The script's last words: what it expected and what it got. Empty if it did not get that far."""
        lines = self.output.splitlines()
        found = [next((line for line in lines[::-1] if line.startswith(word)), "") for word in ("Expected:", "Got:")]
        return found if all(found) else []

    @property
    def shows_the_defect(self) -> bool:
        return self.status == DEFECT and bool(self.verdict)

    @property
    def shows_it_mended(self) -> bool:
        has_said_so = any(line.startswith(("Got: the same", "As expected,")) for line in self.output.splitlines())
        return self.status == MENDED and has_said_so


def in_a_worker(launcher: Launcher, scenario: Scenario, folder: Path, fixes: list[str], seconds: float) -> Trial:
    """The worker has made the slow imports already. Its files go beside `folder`."""
    arguments = {"script": folder / SCRIPT, "scenario": scenario, "fixes": fixes}
    job = Job(folder.name, _run, arguments, folder.parent, seconds, preload=slow_imports(scenario))
    outcome = launcher.run(job)
    if outcome.value is None:
        return Trial(SOMETHING_ELSE, str(outcome.crash))
    return Trial(outcome.value, tail(job.rank_file(0, "log")))


def in_a_new_interpreter(folder: Path, seconds: float) -> Trial:
    """Our package cannot be imported there. Its files go beside `folder`."""
    scratch = folder.with_name(f"{folder.name}-alone")
    scratch.mkdir()
    (scratch / "harness.py").write_text('raise ImportError("a script must need nothing of optim-roundtrip")\n')
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(scratch), os.environ.get("PYTHONPATH")])),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]),  # for ninja
        "PYTHONDONTWRITEBYTECODE": "1",
        "TMPDIR": str(scratch),
        "TORCH_EXTENSIONS_DIR": str(scratch),  # a build that is killed leaves a lock, on which the next waits for ever
    }
    with (scratch / "log").open("wb") as log:
        options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "env": environment}
        process = subprocess.Popen([sys.executable, SCRIPT], cwd=folder, start_new_session=True, **options)
    try:
        return Trial(process.wait(seconds), tail(scratch / "log"))
    except subprocess.TimeoutExpired:
        return Trial(SOMETHING_ELSE, f"{tail(scratch / 'log')}\nno end after {seconds:g} s")
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _run(rank: int, script: Path, scenario: Scenario, fixes: list[str]) -> int:
    import tempfile

    from harness.engines.deepspeed import ops
    from harness.fixes import apply
    from harness.fixes.patching import Patches

    ops.import_built(scenario)
    apply(fixes, untested=True, warn=False)
    if "universal" in fixes:  # which goes with our converter
        Patches(lambda target: None).wrap("deepspeed.checkpoint.ds_to_universal:main", _convert)
    sys.path.insert(0, str(script.parent))
    sys.dont_write_bytecode, tempfile.tempdir = True, str(script.parent.parent)
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as end:
        return end.code if isinstance(end.code, int) else SOMETHING_ELSE
    except BaseException:
        traceback.print_exc()
    return SOMETHING_ELSE


def _convert(upstream: Any, arguments: Any) -> None:
    from harness.formats.conversion import convert

    convert(Path(arguments.input_folder), Path(arguments.output_folder), durable=False)
