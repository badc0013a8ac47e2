"""The manual's tables that are made from the source. `python -m tests.manual.tables` writes them into their pages."""

import re

from harness.fixes.registry import records
from harness.scenario.cases import find_files, load_file

from .pages import PAGES, ROOT, text_of

_TABLE = re.compile(r"(<!-- table: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)
DEFECT_TABLES = {
    "deepspeed": ("open", ["deepspeed"]),
    "front-ends": ("open", ["accelerate", "transformers"]),
    "torch": ("torch", ["torch"]),
    "mended": ("mended", ["deepspeed"]),
    "mended-front-ends": ("mended", ["accelerate", "transformers"]),
}


def _table(*rows):
    lines = [f"| {' | '.join(row)} |\n" for row in rows]
    return "".join([lines[0], "|" + "---|" * len(rows[0]) + "\n", *lines[1:]])


def _with_link(sentence, link):
    return f"{sentence} ([upstream]({link}))" if link else sentence


def _fixes():
    rows = [("Fix", "Without it")]
    for fix in records():
        source = f"../../harness/fixes/catalogue/{fix.name.replace('-', '_')}.py"
        rows.append((f"[`{fix.name}`]({source})", _with_link(fix.wrong, fix.link)))
    return _table(*rows)


def _releases(expectations):
    first, last = (re.findall(r"\d[\d.]+", found.versions) for found in (expectations[0], expectations[-1]))
    if expectations[-1].versions.startswith("=="):
        return last[0]
    return f"{first[0]} to {last[1]}" if len(last) > 1 else f"{first[0]} on"


def _shown_by(expectation):
    if expectation.check:
        return f"`{expectation.check[0]}`"
    return "a hang" if "no end after" in (expectation.error or "") else "a crash"


def _corpus(folder):
    paths = sorted(find_files([ROOT / "scenarios/regressions" / folder]), key=lambda path: path.stem)
    return [(path, load_file(path)[0].scenario.expect) for path in paths]


def _defects(table):
    folder, packages = DEFECT_TABLES[table]
    rows = [("Scenario", "What happens", "Releases", "Shown by", "Fix")]
    for path, expectations in _corpus(folder):
        last = expectations[-1]
        if last.package not in packages:
            continue
        scenario = f"[{path.stem}](../../{path.relative_to(ROOT).as_posix()})"
        fix = f"`{last.unless}`" if last.unless else "none"
        whose = f"{last.package.capitalize()} " if len(packages) > 1 else ""
        releases = whose + _releases(expectations)
        rows.append((scenario, _with_link(last.reason, last.link), releases, _shown_by(last), fix))
    return _table(*(row if folder == "open" else row[:-1] for row in rows))


def with_fresh_tables(text):
    return _TABLE.sub(
        lambda found: found[1] + (_fixes() if found[2] == "fixes" else _defects(found[2])) + found[3], text
    )


if __name__ == "__main__":
    for page in PAGES:
        (ROOT / page).write_text(with_fresh_tables(text_of(page)), encoding="utf-8")
