"""`roundtrip init`."""

import click


@click.command("init")
def command() -> None:
    """Start a suite of scenarios."""
    raise click.UsageError("not written yet")
