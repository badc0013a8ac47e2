"""Says that a package is missing before a rank meets that, where it would be blamed on the code under test."""

from __future__ import annotations

import importlib.metadata
import importlib.util

from packaging.version import Version

from harness.errors import HarnessError
from harness.scenario.cases import Case
from harness.scenario.schema import HuggingFace

# Transformers 5 takes an older one for none at all.
_OLDEST_ACCELERATE = Version("1.1")


def require_extras(case: Case) -> None:
    scenario = case.scenario
    if scenario.frontend != "deepspeed":
        needs = ["accelerate", "transformers"]  # each imports the other when DeepSpeed is in use
    elif isinstance(scenario.model, HuggingFace):
        needs = ["transformers"]
    else:
        return
    if trouble := _trouble(needs):
        extra = "accelerate" if scenario.frontend == "accelerate" else "transformers"
        raise HarnessError(
            f"{case.document.path}: {case.name} needs {trouble}. Install the harness with its [{extra}] extra, or "
            f"run: pip install --upgrade {' '.join(needs)}"
        )


def _trouble(needs: list[str]) -> str | None:
    for package in needs:
        if importlib.util.find_spec(package) is None:
            return f"{package}, which is not installed"
    if "accelerate" not in needs:
        return None
    try:
        accelerate, transformers = (Version(importlib.metadata.version(package)) for package in needs)
    except importlib.metadata.PackageNotFoundError:  # a checkout on the import path
        return None
    if transformers.major >= 5 and accelerate < _OLDEST_ACCELERATE:
        return f"accelerate {_OLDEST_ACCELERATE} or later beside transformers {transformers}, and it is {accelerate}"
    return None
