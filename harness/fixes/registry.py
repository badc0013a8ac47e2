"""Applies, reverts and reports the fixes."""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
import sys
import warnings
from collections.abc import Iterable
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from harness.fixes import patching
from harness.fixes.patching import Fix, FixStatus, Patches, Wrapper, find
from harness.scenario.schema import Scenario, requested_fixes
from harness.scenario.vocabulary import FIXES

_applied: dict[str, Patches] = {}
_unrecognised: dict[str, str] = {}  # what a fix looked for, and did not find, in a package imported later
_watching: dict[str, Patches] = {}  # for the use of a fix that is off
_missed: set[str] = set()


def record(name: str) -> Fix:
    return importlib.import_module(f"harness.fixes.catalogue.{name.replace('-', '_')}").FIX


def active_fixes(scenario: Scenario) -> list[str]:
    """Those that it turns on, less any that would undo what it asks for."""
    return [name for name in scenario.fixes if record(name).is_wanted(scenario)]


def apply(names: str | Iterable[str] = "all", *, untested: bool = False, warn: bool = True) -> list[FixStatus]:
    """Applies the named fixes to this process, and says of each what became of it. Calling it again is harmless.

    A fix is left off, with a warning, where it does not recognise the installed code. That includes a release newer
    than it was tested with, which may have mended the defect: once `roundtrip run` passes there, set `untested`.
    """
    wanted = requested_fixes(names)
    for name in wanted:
        found = _status(name, untested)
        if found.state == "not applied":
            _install(record(name))
        elif found.state == "unsupported" and record(name).only_around:
            _watch_for_use(found, warn)
        elif found.state == "unsupported" and warn:
            _warn_that_it_is_off(found)
    return status(wanted)


def _warn_that_it_is_off(found: FixStatus) -> None:
    warnings.warn(f"optim-roundtrip fix {found.name} is off: {found.detail}", RuntimeWarning, stacklevel=3)


def _watch_for_use(found: FixStatus, warn: bool) -> None:
    """A script hears of such a fix only once it does what the fix is for."""

    def used(upstream: Wrapper, *arguments: Any, **keywords: Any) -> Any:
        if warn and found.name not in _missed:
            _warn_that_it_is_off(found)
        _missed.add(found.name)
        return upstream(*arguments, **keywords)

    if found.name not in _watching:
        patches = _watching[found.name] = Patches(lambda target: None)
        for target in record(found.name).only_around:
            patches.wrap_on_import(target, used)


def revert(names: str | Iterable[str] = "all") -> None:
    """Gives the upstream code back. Call it between optimizer steps."""
    for name in reversed(requested_fixes(names)):
        _unrecognised.pop(name, None)
        _stop_watching(name)
        if patches := _applied.pop(name, None):
            patches.undo()


def _stop_watching(name: str) -> None:
    _missed.discard(name)
    if patches := _watching.pop(name, None):
        patches.undo()


def status(names: str | Iterable[str] = "all") -> list[FixStatus]:
    """The state of each fix for the installed versions. Changes nothing."""
    return [_for_this_script(_status(name)) for name in requested_fixes(names)]


def _for_this_script(found: FixStatus) -> FixStatus:
    if found.state == "unsupported" and record(found.name).only_around and found.name not in _missed:
        return FixStatus(found.name, "not applied", found.detail)
    return found


def _status(name: str, untested: bool = False) -> FixStatus:
    fix = record(name)
    if (version := _version_of(fix.package)) is None:
        return FixStatus(name, "not needed", f"{fix.package_name} is not installed")
    release = f"{fix.package_name} {version}"
    if not _is_among(version, fix.needed):
        return FixStatus(name, "not needed", f"{release} does not have the defect")
    if any(clause.startswith(">=") and not _is_among(version, clause) for clause in fix.tested.split(",")):
        return FixStatus(name, "unsupported", f"{release} is older than those tested, {fix.tested}")
    if missing := _unrecognised.get(name) or next(filter(_is_missing, (*fix.wraps(), *fix.uses)), None):
        return FixStatus(name, "unsupported", f"the installed code has no {missing}")
    caveat = "" if _is_among(version, fix.tested) else f"{release} is newer than those tested, {fix.tested}"
    if name in _applied:
        return FixStatus(name, "applied", caveat)
    if caveat and not untested:
        return FixStatus(name, "unsupported", f"{caveat}; if `roundtrip run` passes with it, pass untested=True")
    return FixStatus(name, "not applied", caveat)


def _version_of(package: str) -> str | None:
    module = importlib.import_module(package) if package == "deepspeed" else sys.modules.get(package)
    version = getattr(module, "__version__", None) or _installed_version(package)
    return version and Version(version).base_version


@functools.cache
def _installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


@functools.cache  # every rank asks several times for each fix
def _is_among(version: str, releases: str) -> bool:
    return version in SpecifierSet(releases)


def _is_missing(target: str) -> bool:
    try:
        find(target)
    except (ImportError, AttributeError):
        return True
    return False


def _install(fix: Fix) -> None:
    def unrecognised(target: str) -> None:
        _unrecognised[fix.name] = target
        patching.warn(fix.name, f"there is no {target} to fix")

    _stop_watching(fix.name)
    patches = _applied[fix.name] = Patches(unrecognised)
    for target, wrapper in fix.wraps().items():
        patches.wrap(target, wrapper)
    for target, wrapper in fix.wraps_on_import.items():
        patches.wrap_on_import(target, wrapper)


def records() -> list[Fix]:
    return [record(name) for name in FIXES]
