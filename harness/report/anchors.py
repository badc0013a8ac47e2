"""The address of a result on the page. It comes from the name, so a link holds from one night to the next."""

from __future__ import annotations

import hashlib
import re
from collections import Counter

from harness.results import Result


class Anchors:
    def __init__(self, results: list[Result]) -> None:
        files = Counter(name for name, _ in {(result.name, result.file) for result in results})
        taken: Counter[str] = Counter()
        self._anchors = {}
        for result in results:
            anchor = _anchor(result.name, result.file if files[result.name] > 1 else "")
            taken[anchor] += 1
            self._anchors[id(result)] = anchor if taken[anchor] == 1 else f"{anchor}-{taken[anchor]}"

    def __call__(self, result: Result) -> str:
        return self._anchors[id(result)]


def _anchor(name: str, file: str) -> str:
    """The digest tells apart the names that differ only in what an address cannot hold."""
    digest = hashlib.sha256(f"{name}\n{file}".encode(errors="backslashreplace")).hexdigest()
    return "-".join(["case", *re.findall("[A-Za-z0-9_]+", name[:60]), digest[:6]])
