"""The `roundtrip` command. Each subcommand lies in `harness.commands`, and is imported only when it is named."""

from __future__ import annotations

import atexit
import contextlib
import errno
import importlib
import math
import os
import signal
import sys
import time
import traceback
from typing import Any, NoReturn

import click

from harness.errors import HarnessError, InputError
from harness.report.text import printable

_COMMANDS = {
    "verify": "harness.commands.verify.command",
    "run": "harness.commands.run",
    "validate": "harness.commands.validate",
    "check": "harness.commands.check.command",
    "convert": "harness.commands.convert",
    "inspect": "harness.commands.inspect",
    "diff": "harness.commands.diff",
    "fuzz": "harness.commands.fuzz.command",
    "repro": "harness.commands.repro.command",
    "versions": "harness.commands.versions.command",
    "fixes": "harness.commands.fixes",
    "init": "harness.commands.init.command",
}
_SECONDS_TO_WIND_UP = 10


class _Commands(click.Group):
    def list_commands(self, context: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        return importlib.import_module(_COMMANDS[name]).command if name in _COMMANDS else None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="optim-roundtrip")
def roundtrip() -> None:
    """Proves that a distributed training run keeps its optimizer state.

    \b
    Exit status: 0 all held
                 1 a difference, or the code under test crashed or hung
                 2 bad usage or bad input
                 3 the harness itself could not run, or nothing ran
    """


def main() -> NoReturn:
    _interrupt_on(signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    status = 3  # Python's own status for a failure, 1, would blame the code under test
    with contextlib.suppress(OSError):  # from writing an error message
        status = _run()
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:  # Python would try again as it exits, and then change the status to 120
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(status)


def _run() -> int:
    try:
        return roundtrip.main(prog_name="roundtrip", standalone_mode=False) or 0
    except click.ClickException as error:
        error.show()
        return 2
    except (InputError, HarnessError) as error:
        click.echo(printable(str(error)), err=True)
        return 2 if isinstance(error, InputError) else 3
    except (click.Abort, KeyboardInterrupt):
        click.echo("interrupted", err=True)
    except SystemExit as error:
        if error.code != 1:  # commands return their status; click and rich exit with 1 at a closed pipe
            raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            click.echo(printable(f"the disk is full: {error}"), err=True)
        else:
            traceback.print_exc()
    return 3


def _interrupt_on(*numbers: signal.Signals) -> None:
    """`timeout` and CI runners send a second signal soon after the first, which must not cost the report."""
    last = -math.inf

    def interrupt(*_: Any) -> None:
        nonlocal last
        if time.monotonic() - last > _SECONDS_TO_WIND_UP:
            last = time.monotonic()
            raise KeyboardInterrupt

    for number in numbers:
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, interrupt)
            # Python drops its handlers as it exits, and a late signal would then replace the status.
            atexit.register(signal.signal, number, signal.SIG_IGN)
