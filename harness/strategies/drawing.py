"""What all the strategies draw with, and what this machine lets them draw."""

from __future__ import annotations

import functools
import importlib.util
import os
import shutil

from hypothesis import strategies as st

Draw = st.DrawFn
choice = st.sampled_from


def sometimes(one_in: int) -> st.SearchStrategy[bool]:
    return choice([False] * (one_in - 1) + [True])


@functools.cache
def is_installed(*packages: str) -> bool:
    return all(importlib.util.find_spec(package) for package in packages)


def has_compiler() -> bool:
    return shutil.which(os.environ.get("CXX", "c++")) is not None
