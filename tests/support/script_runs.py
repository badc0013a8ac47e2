"""Verifies the scripts of fixtures/scripts, as they are or with edits, in a folder of the test's own."""

import shlex
import shutil
import socket
import sys
from pathlib import Path

import yaml

import harness

SCRIPTS = Path(__file__).parents[2] / "fixtures" / "scripts"
RUNS = yaml.safe_load((SCRIPTS / "runs.yaml").read_text())
BUGS = yaml.safe_load((SCRIPTS / "bugs.yaml").read_text())
ENVIRONMENT = {
    "DS_ACCELERATOR": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}


def free_port():
    with socket.socket() as own:
        own.bind(("127.0.0.1", 0))
        return str(own.getsockname()[1])


def words_of(command, folder):
    """With this interpreter's launchers, each on a port of its own, and the script in `folder`."""
    program, *words = (str(folder / word) if word.endswith(".py") else word for word in shlex.split(command))
    if program == "python":
        return [sys.executable, *words]
    launcher = str(Path(sys.executable).with_name(program))
    if program == "torchrun":
        return [launcher, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", *words]
    if program == "deepspeed":
        return [launcher, "--master_addr=127.0.0.1", f"--master_port={free_port()}", *words]
    return [launcher, words[0], "--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}", *words[1:]]


def copy_scripts(folder, run, edits=None):
    shutil.copytree(SCRIPTS, folder, dirs_exist_ok=True)
    return edited(next(folder / word for word in RUNS[run]["command"].split() if word.endswith(".py")), edits)


def edited(script, edits):
    text = script.read_text()
    for old, new in (edits or {}).items():
        assert text.count(old) == 1, f"{script.name} has {old!r} {text.count(old)} times"
        text = text.replace(old, new)
    script.write_text(text)
    return script


def verify(folder, run="plain", edits=None, **options):
    """The report's one result."""
    copy_scripts(folder, run, edits)
    entry = RUNS[run]
    resume = entry.get("resume", f"{entry['command']} {entry.get('and_to_resume', '')}")
    own = {name: entry[name] for name in ("at", "fixes") if name in entry}
    options = own | {"resume": words_of(resume, folder), "work": folder / "work"} | options
    (result,) = harness.verify(words_of(entry["command"], folder), **options).results
    return result
