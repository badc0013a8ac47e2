"""No link in the manual is dead, and no file of the project names a page that is gone."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SOURCE_FOLDERS = ("harness", "tests", "fixtures", "scenarios", "benchmarks", ".ci", ".github")
SOURCE_SUFFIXES = (".py", ".yaml", ".yml", ".html", ".j2", ".js", ".toml")
NAMED_PAGE = re.compile(r"(?<![\w/])(docs/[\w./-]+\.\w+)(?:#([\w-]+))?")


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def leads_somewhere(file, anchor):
    if not file.exists():
        return False
    headings = re.findall(r"^#+ (.+)$", prose(file), re.MULTILINE) if anchor else []
    return not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    dead = []
    for target in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        file, _, anchor = target.partition("#")
        if "://" not in target and not leads_somewhere(page.parent / file if file else page, anchor):
            dead.append(target)
    assert dead == []


def test_each_page_that_the_source_names_exists():
    files = [file for folder in SOURCE_FOLDERS for file in (ROOT / folder).rglob("*") if file.suffix in SOURCE_SUFFIXES]
    named = [
        (str(file.relative_to(ROOT)), path, anchor)
        for file in (*files, ROOT / "Makefile", ROOT / "pyproject.toml")
        for path, anchor in NAMED_PAGE.findall(file.read_text(encoding="utf-8", errors="replace"))
    ]
    assert named
    assert [(file, path, anchor) for file, path, anchor in named if not leads_somewhere(ROOT / path, anchor)] == []
