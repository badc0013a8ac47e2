"""The manual's pages and their code blocks."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(path.relative_to(ROOT).as_posix() for path in (ROOT / "docs").rglob("*.md"))]
_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)


class Block(NamedTuple):
    language: str
    text: str

    @property
    def file(self):
        """The name that its first line tells the reader to save it under."""
        named = re.match(r"(?:#!.*\n)?# ([\w/-]+\.\w+)\n", self.text)
        return named[1] if named else None

    @property
    def is_scenario(self):
        return self.language == "yaml" and not self.file


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def prose_of(page):
    return _BLOCK.sub("", text_of(page))


def blocks_of(page):
    return [Block(*found) for found in _BLOCK.findall(text_of(page))]
