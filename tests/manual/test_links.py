"""No link in the manual is dead, and no file of the project names a page that is gone."""

import re

import pytest

from .pages import PAGES, ROOT, prose_of

SOURCE_FOLDERS = ("harness", "tests", "fixtures", "scenarios", "benchmarks", ".ci", ".github")
SOURCE_SUFFIXES = (".py", ".yaml", ".yml", ".html", ".j2", ".js", ".toml")
NAMED_PAGE = re.compile(r"(?<![\w/])(docs/[\w./-]+\.\w+)(?:#([\w-]+))?")


def leads_somewhere(file, anchor=""):
    if not file.exists():
        return False
    headings = re.findall(r"^#+ (.+)$", prose_of(file), re.MULTILINE) if anchor else []
    return not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    dead = []
    for target in re.findall(r"\]\(([^)\s]+)\)", prose_of(page)):
        file, _, anchor = target.partition("#")
        if "://" not in target and not leads_somewhere((ROOT / page).parent / file if file else ROOT / page, anchor):
            dead.append(target)
    assert dead == []


def test_the_index_lists_every_page():
    listed = {f"docs/{target}" for target in re.findall(r"\]\(([^)#]+)\)", prose_of("docs/README.md"))}
    assert set(PAGES) - listed == {"README.md", "docs/README.md"}


def test_each_file_that_the_manual_names_exists():
    text = "".join(map(prose_of, PAGES))
    in_the_project = re.findall(rf"[` ]((?:{'|'.join(SOURCE_FOLDERS[:5])})/[\w./-]*\w)[` ]", text)
    in_the_package = re.findall(r"`(\w+/\w+\.py)`", text)
    assert in_the_project and in_the_package
    named = {*in_the_project, *in_the_package}
    assert [path for path in named if not (ROOT / path).exists() and not (ROOT / "harness" / path).exists()] == []


def test_each_page_that_the_source_names_exists():
    files = [file for folder in SOURCE_FOLDERS for file in (ROOT / folder).rglob("*") if file.suffix in SOURCE_SUFFIXES]
    named = [
        (str(file.relative_to(ROOT)), path, anchor)
        for file in (*files, ROOT / "Makefile", ROOT / "pyproject.toml")
        for path, anchor in NAMED_PAGE.findall(file.read_text(encoding="utf-8", errors="replace"))
    ]
    assert named
    assert [(file, path, anchor) for file, path, anchor in named if not leads_somewhere(ROOT / path, anchor)] == []
