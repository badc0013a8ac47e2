"""Runs a command, and ends every process that it started once our standard input is closed.

Launchers give their ranks sessions of their own, so no process group holds them all. The input is also closed when
`roundtrip` itself is killed. The command's exit status goes to the standard output, and its own output to our error.
"""

from __future__ import annotations

import contextlib
import json
import subprocess
import sys
import threading

import psutil

from harness.launch.leftovers import adopt_orphans


def main() -> None:
    command, environment = json.loads(sys.stdin.readline())
    adopt_orphans()
    child = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=sys.stderr)
    threading.Thread(target=lambda: print(child.wait(), flush=True), daemon=True).start()
    sys.stdin.read()
    while descendants := psutil.Process().children(recursive=True):
        ended = []
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
                ended.append(process)
        if not ended:  # what is left runs as another user
            break
        psutil.wait_procs(ended, timeout=0.2)
