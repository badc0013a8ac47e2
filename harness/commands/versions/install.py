"""DeepSpeed releases, each installed once in a folder of its own in the cache."""

from __future__ import annotations

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import filelock
from packaging.version import Version

from harness.errors import HarnessError, InputError
from harness.excerpts import last_lines
from harness.scenario.vocabulary import brief
from harness.user_cache import cache_folder

OLDEST = Version("0.18.2")
_RELEASE = re.compile(r"v?([0-9]{1,6}\.[0-9]{1,6}(?:\.[0-9]{1,6})?(?:(?:a|b|rc|\.post)[0-9]{1,6})?)")
_PIP_SECONDS = 900
_NEWEST_SHOWN = 8
# `-m pip` would run a pip.py that lies in the current folder.
_RUN_PIP = "import sys; sys.path[:] = filter(None, sys.path); import runpy; runpy.run_module('pip', None, '__main__')"


def parse_releases(lists: Iterable[str]) -> list[str]:
    """Versions and `latest`, joined by commas, as distinct versions with the oldest first."""
    words = [word.strip().lower() for joined in lists for word in joined.split(",") if word.strip()]
    if not words:
        raise InputError("--deepspeed: name at least one release, as in 0.19.9,latest")
    versions = {_version(word) for word in words if word != "latest"}
    if "latest" in words:
        versions.add(max(_published()))
    return [str(version) for version in sorted(versions)]


def install(release: str, say: Callable[[str], None] = lambda _: None) -> Path:
    """The folder to put first on the import path. It appears whole or not at all."""
    if own := _in_this_environment(release):
        return own
    folder = cache_folder() / "releases" / release
    try:
        if not _holds(folder, release):
            folder.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(folder.with_name(f"{release}.lock")):
                if not _holds(folder, release):
                    say(f"installing DeepSpeed {release} in {folder}, once")
                    _install(release, folder)
    except OSError as error:
        raise HarnessError(
            f"DeepSpeed {release} cannot be installed: {error}. ROUNDTRIP_CACHE moves the cache"
        ) from None
    return folder


def _version(word: str) -> Version:
    if not (match := _RELEASE.fullmatch(word)):
        raise InputError(f"--deepspeed: expected a release such as 0.19.9, or 'latest', not {brief(word)}")
    lacks_a_patch_number = re.fullmatch(r"\d+\.\d+", match[1])
    version = Version(f"{match[1]}.0" if lacks_a_patch_number else match[1])
    if version < OLDEST:
        raise InputError(f"--deepspeed: {version} is older than {OLDEST}, the oldest release that the harness drives")
    return version


def _in_this_environment(release: str) -> Path | None:
    """A checkout or a local build may carry a release's number without being that release."""
    try:
        found = importlib.metadata.distribution("deepspeed")
    except importlib.metadata.PackageNotFoundError:
        return None
    folder = Path(str(found.locate_file("")))
    return folder if _holds(folder, release) and found.read_text("direct_url.json") is None else None


def _holds(folder: Path, release: str) -> bool:
    """An older pip writes egg-info."""
    records = [*folder.glob(f"deepspeed-{release}.dist-info"), *folder.glob(f"deepspeed-{release}-py*.egg-info")]
    return (folder / "deepspeed" / "__init__.py").is_file() and bool(records)


def _install(release: str, folder: Path) -> None:
    for leftover in (folder, *folder.parent.glob(f".{release}-*")):
        shutil.rmtree(leftover, ignore_errors=True)
    # A new name each time, because the pip of a killed run may still be writing under the last one.
    with tempfile.TemporaryDirectory(prefix=f".{release}-", dir=folder.parent, ignore_cleanup_errors=True) as draft:
        target = Path(draft, "target")
        pip = _pip("install", "--no-deps", "--no-user", "--target", str(target), f"deepspeed=={release}")
        if pip.returncode == 0 and _holds(target, release):
            target.rename(folder)
            return
    if Version(release) not in (published := _published("--pre")):
        newest = ", ".join(map(str, sorted(published)[-_NEWEST_SHOWN:]))
        raise InputError(f"--deepspeed: there is no release {release}. The newest are: {newest}")
    raise HarnessError(f"pip could not install DeepSpeed {release}:\n{last_lines(pip.stdout.strip(), 2000)}")


def _published(*options: str) -> list[Version]:
    pip = _pip("index", "versions", *options, "deepspeed")
    if not (listed := re.search(r"^Available versions: (.+)$", pip.stdout, re.MULTILINE)):
        raise HarnessError(f"pip could not list DeepSpeed's releases:\n{last_lines(pip.stdout.strip(), 2000)}")
    return [Version(word) for word in listed[1].split(",")]


def _pip(*arguments: str) -> subprocess.CompletedProcess[str]:
    # A user's build switches would compile ops or rename the release, and their constraints would pin another one.
    unwanted = ("DS_BUILD_", "PIP_CONSTRAINT", "PIP_QUIET")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(unwanted)}
    try:
        return subprocess.run(
            [sys.executable, "-c", _RUN_PIP, "--disable-pip-version-check", "--no-input", "--no-color", *arguments],
            env=environment | {"DS_BUILD_OPS": "0"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=_PIP_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise HarnessError(f"pip {arguments[0]} did not end within {_PIP_SECONDS} s") from None
