"""`roundtrip check`."""

import click


@click.command("check")
def command() -> None:
    """Say whether a run with this DeepSpeed config survives a resume."""
    raise click.UsageError("not written yet")
