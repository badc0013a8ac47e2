"""DeepSpeed's converter writes one dialect from ZeRO-1/2, and another from ZeRO-3.

Before 0.20.4 a stage loads only its own dialect, so our output has both. From 0.20.4 on every stage loads either, and
refuses a folder that has both. No folder suits both kinds of loader. The fixes' loader takes any.
"""

from __future__ import annotations

import importlib.metadata

from packaging.version import InvalidVersion, Version

from harness.errors import InputError

_REFUSES_BOTH = Version("0.20.4")


def wants_one_dialect(release: str | None = None) -> bool:
    """Of DeepSpeed's own loader in that release, by default the installed one."""
    release = importlib.metadata.version("deepspeed") if release is None else release
    try:
        return Version(Version(release).base_version) >= _REFUSES_BOTH
    except (InvalidVersion, TypeError):
        raise InputError(f"for_deepspeed: {release!r} is no release. Give one such as {_REFUSES_BOTH}") from None
