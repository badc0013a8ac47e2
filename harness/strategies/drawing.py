"""What all the strategies draw with, and what this machine lets them draw."""

from __future__ import annotations

import functools
import importlib.util
import os
import shutil
from importlib.metadata import version
from pathlib import Path

from hypothesis import strategies as st
from packaging.version import Version

Draw = st.DrawFn
choice = st.sampled_from


def sometimes(one_in: int) -> st.SearchStrategy[bool]:
    return choice([False] * (one_in - 1) + [True])


@functools.cache
def is_installed(*packages: str) -> bool:
    return all(importlib.util.find_spec(package) for package in packages)


def has_compiler() -> bool:
    return shutil.which(os.environ.get("CXX", "c++")) is not None


@functools.cache
def has_autoep() -> bool:
    """It needs Transformers 5. DeepSpeed's source is looked for, since importing it takes seconds."""
    spec = importlib.util.find_spec("deepspeed")
    is_deepspeeds = spec and spec.origin and (Path(spec.origin).parent / "module_inject" / "auto_ep.py").exists()
    return bool(is_deepspeeds) and is_installed("transformers") and Version(version("transformers")).major >= 5
