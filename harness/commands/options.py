"""Options that several commands share."""

from pathlib import Path
from typing import Any

import click

from harness.launch.devices import DEVICES
from harness.report.files import check_writable


def _writable(context: click.Context, parameter: click.Parameter, path: Path | None) -> Path | None:
    if path:
        check_writable(path)
    return path


PATH = click.Path(path_type=Path)
OUTPUT_FILE: dict[str, Any] = {"type": PATH, "callback": _writable, "metavar": "FILE"}

json_file = click.option("--json", "json_file", help="Also write the result as JSON.", **OUTPUT_FILE)
fixes = click.option("--fixes", metavar="all|none|A,B", help="The fixes to apply, in place of each scenario's own.")
names = click.option(
    "--case", "names", multiple=True, metavar="NAME", help="Run only the case of this name. May be repeated."
)
jobs = click.option("-j", "--jobs", type=click.IntRange(min=1), default=1, help="How many cases to run at once.")
device = click.option(
    "--device",
    type=click.Choice(DEVICES, case_sensitive=False),
    default="auto",
    help="Where the ranks train. auto, the default, is cuda if torch sees two GPUs or more. "
    "With cuda, ranks share the GPUs if there are too few.",
)
strict = click.option(
    "--no-strict",
    "--no_strict",
    "strict",
    flag_value=False,
    default=True,
    help="Accept a model file whose weights or step count differ from the shards', and an earlier save's "
    "files in a DCP folder.",
)
