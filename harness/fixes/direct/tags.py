"""Which save a load without a tag takes."""

from __future__ import annotations

from pathlib import Path

from harness.fixes.universal.pointers import saved_step, tag_in


def newest_tag(folder: Path, load_universal: bool) -> tuple[str | None, str | None]:
    """The tag, and what the user should hear of the choice. Every save moves `latest`, and none `latest_universal`."""
    latest, converted = tag_in(folder / "latest"), tag_in(folder / "latest_universal")
    if latest is None or converted is None:
        return latest or converted, None
    if not load_universal:
        return latest, None
    step, converted_step = saved_step(folder / latest), saved_step(folder / converted)
    if step == converted_step:
        return converted, None
    is_later = step is not None and (converted_step is None or step > converted_step)
    taken, other = (latest, converted) if is_later else (converted, latest)
    return taken, (
        f"in {folder}, 'latest' names {_described(latest, step)}, and 'latest_universal' "
        f"{_described(converted, converted_step)}. {taken} is loaded; to load the other, pass tag={other!r}"
    )


def _described(tag: str, step: int | None) -> str:
    return f"{tag}, which cannot be read" if step is None else f"{tag}, of step {step}"
