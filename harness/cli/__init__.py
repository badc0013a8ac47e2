"""The `roundtrip` command. Each subcommand is a module here, imported only when it is named."""

from __future__ import annotations

import importlib
import signal
import sys
import traceback
from typing import Any, NoReturn

import click

from harness.errors import HarnessError, InputError
from harness.report.text import printable

_COMMANDS = ("run", "validate", "check", "convert", "inspect", "diff", "fuzz", "versions", "fixes", "init")


class _Commands(click.Group):
    def list_commands(self, context: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        return importlib.import_module(f"harness.cli.{name}").command if name in _COMMANDS else None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="optim-roundtrip")
def roundtrip() -> None:
    """Proves that a DeepSpeed run keeps its optimizer state.

    \b
    Exit status: 0 all held
                 1 a difference, or the code under test crashed or hung
                 2 bad usage or bad input
                 3 the harness itself could not run, or nothing ran
    """


def _interrupt(*_: Any) -> NoReturn:
    raise KeyboardInterrupt


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, _interrupt)
    try:
        status = roundtrip.main(prog_name="roundtrip", standalone_mode=False) or 0
    except click.ClickException as error:
        error.show()
        status = 2
    except (InputError, HarnessError) as error:
        click.echo(printable(str(error)), err=True)
        status = 2 if isinstance(error, InputError) else 3
    except click.Abort:
        click.echo("interrupted", err=True)
        status = 3
    except Exception:  # Python's own status for this, 1, would blame the code under test
        traceback.print_exc()
        status = 3
    sys.exit(status)
