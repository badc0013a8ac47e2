"""Applies, reverts and reports the fixes."""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Iterable

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from harness.errors import InputError
from harness.fixes.patching import Fix, FixStatus, Patches, find
from harness.scenario.schema import parse_fixes
from harness.scenario.vocabulary import FIXES

_applied: dict[str, Patches] = {}
_unrecognised: dict[str, str] = {}  # what a fix looked for, and did not find, in a package imported later


def record(name: str) -> Fix:
    return importlib.import_module(f"harness.fixes.{name.replace('-', '_')}").FIX


def apply(names: str | Iterable[str] = "all") -> list[FixStatus]:
    """Applies the named fixes to this process, and says of each what became of it. Calling it again is harmless.

    A fix that does not recognise the installed code is left off, with a warning.
    """
    wanted = _parsed(names)
    for name in wanted:
        found = _status(name)
        if found.state == "not applied":
            _install(record(name))
        if found.state == "unsupported" or (found.state == "not applied" and found.detail):
            warnings.warn(f"optim-roundtrip fix {name}: {found.detail}", RuntimeWarning, stacklevel=2)
    return status(wanted)


def revert(names: str | Iterable[str] = "all") -> None:
    """Gives the upstream code back. Call it between optimizer steps."""
    for name in reversed(_parsed(names)):
        if patches := _applied.pop(name, None):
            patches.undo()


def status(names: str | Iterable[str] = "all") -> list[FixStatus]:
    """The state of each fix for the installed versions. Changes nothing."""
    return [_status(name) for name in _parsed(names)]


def _parsed(names: str | Iterable[str]) -> list[str]:
    try:
        return parse_fixes(names if isinstance(names, str) else list(names))
    except ValueError as error:
        raise InputError(str(error)) from None


def _status(name: str) -> FixStatus:
    import deepspeed

    fix, version = record(name), Version(deepspeed.__version__).base_version
    if version not in SpecifierSet(fix.needed):
        return FixStatus(name, "not needed", f"DeepSpeed {version} does not have the defect")
    missing = _unrecognised.get(name) or next(filter(_is_missing, (*fix.wraps, *fix.uses)), None)
    if missing:
        return FixStatus(name, "unsupported", f"left off with DeepSpeed {version}: there is no {missing}")
    tested = SpecifierSet(fix.tested)
    if any(clause.operator == ">=" and version not in clause for clause in tested):
        return FixStatus(name, "unsupported", f"left off: DeepSpeed {version} is older than those tested, {fix.tested}")
    untested = f"DeepSpeed {version} is newer than those tested, {fix.tested}; run `roundtrip run` to check it"
    return FixStatus(name, "applied" if name in _applied else "not applied", "" if version in tested else untested)


def _is_missing(target: str) -> bool:
    try:
        find(target)
    except (ImportError, AttributeError):
        return True
    return False


def _install(fix: Fix) -> None:
    def unrecognised(target: str) -> None:
        _unrecognised[fix.name] = target
        warnings.warn(f"optim-roundtrip fix {fix.name}: there is no {target} to fix", RuntimeWarning, stacklevel=1)

    patches = _applied[fix.name] = Patches(unrecognised)
    for target, wrapper in fix.wraps.items():
        patches.wrap(target, wrapper)
    for target, wrapper in fix.wraps_on_import.items():
        patches.wrap_on_import(target, wrapper)


def records() -> list[Fix]:
    return [record(name) for name in FIXES]
