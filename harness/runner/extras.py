"""Says that a package is missing before a rank meets that, where it would be blamed on the code under test."""

from __future__ import annotations

import importlib.metadata
import importlib.util
from pathlib import Path

from packaging.version import Version

from harness.errors import HarnessError
from harness.scenario.cases import Case
from harness.scenario.models import HuggingFace, has_adapters
from harness.scenario.parallelism import uses_autoep

# By front end: from which Transformers on it cannot start without which Accelerate.
_PAIRS = {"accelerate": (Version("5"), Version("1.1")), "trainer": (Version("4.57"), Version("1.3"))}


def require_extras(case: Case) -> None:
    scenario = case.scenario
    if has_adapters(scenario.model) and (trouble := _missing(["peft"])):
        raise HarnessError(
            f"{case.document.path}: {case.name} has model.lora, and so needs {trouble}. Install the harness with its "
            "[lora] extra, or run: pip install peft"
        )
    if scenario.frontend != "deepspeed":
        needs = ["accelerate", "transformers"]  # each imports the other when DeepSpeed is in use
    elif isinstance(scenario.model, HuggingFace):
        needs = ["transformers"]
    else:
        return
    if trouble := _missing(needs) or _mismatch(scenario.frontend):
        extra = "accelerate" if scenario.frontend == "accelerate" else "transformers"
        raise HarnessError(
            f"{case.document.path}: {case.name} needs {trouble}. Install the harness with its [{extra}] extra, or "
            f"run: pip install --upgrade {' '.join(needs)}"
        )


def absent_feature(case: Case) -> str | None:
    """Why the case is skipped: only some releases of the packages that it needs can run it."""
    if uses_autoep(case.scenario) and not _missing(["deepspeed", "transformers"]) and not has_autoep():
        return "it needs a DeepSpeed that has AutoEP, and Transformers 5 or later"
    is_hsdp = any(phase.replicas > 1 for phase in case.scenario.phases)
    if is_hsdp and case.scenario.frontend != "deepspeed" and _is_older("accelerate", "1.10"):
        return "HSDP under a front end needs Accelerate 1.10 or later"
    return None


def _is_older(package: str, release: str) -> bool:
    try:
        return Version(importlib.metadata.version(package)) < Version(release)
    except importlib.metadata.PackageNotFoundError:
        return False


def has_autoep() -> bool:
    """It needs Transformers 5. DeepSpeed's source is looked for, since importing it takes seconds."""
    spec = importlib.util.find_spec("deepspeed")
    if not (spec and spec.origin and (Path(spec.origin).parent / "module_inject" / "auto_ep.py").exists()):
        return False
    try:
        return Version(importlib.metadata.version("transformers")).major >= 5
    except importlib.metadata.PackageNotFoundError:
        return False


def _missing(needs: list[str]) -> str | None:
    for package in needs:
        if importlib.util.find_spec(package) is None:
            return f"{package}, which is not installed"
    return None


def _mismatch(frontend: str) -> str | None:
    if frontend not in _PAIRS:
        return None
    try:
        transformers = Version(importlib.metadata.version("transformers"))
        accelerate = Version(importlib.metadata.version("accelerate"))
    except importlib.metadata.PackageNotFoundError:  # a checkout on the import path
        return None
    since, needed = _PAIRS[frontend]
    if transformers >= since and accelerate < needed:
        return f"accelerate {needed} or later beside transformers {transformers}, and it is {accelerate}"
    return None
