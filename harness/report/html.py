"""A report as one web page that needs no other file and no network. Its templates are in `page/`."""

from __future__ import annotations

import base64
import hashlib
import re
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup, escape

from harness.excerpts import CUT, first_lines, last_lines
from harness.report import causes, charts, grid, maps, overview, text
from harness.report.anchors import Anchors
from harness.results import MOST_DIFFERENCES, Difference, Report, Result

_FAILURES_IN_FULL = 50  # the later ones draw fewer states, to keep the page small
_LONGEST_LOG = 20_000


def render(report: Report) -> str:
    style, script = _asset("style.css"), _asset("page.js")
    by_verdict = {
        verdict: [result for result in report.results if result.verdict == verdict] for verdict in overview.VERDICTS
    }
    notes: dict[str, list[Result]] = {}
    for result in report.results:
        for warning in text.notes(result):
            notes.setdefault(warning, []).append(result)
    columns, rows = grid.arrange(report.results)
    found = causes.causes_of(overview.failures(report))
    ordered = causes.in_order(found)
    firsts_then_others = [result for result, _ in sorted(ordered, key=lambda pair: pair[1] is not None)]
    in_full = {id(result) for result in firsts_then_others[:_FAILURES_IN_FULL]}
    return (
        _templates(Anchors(report.results))
        .get_template("report.html")
        .render(
            report=report,
            by_verdict=by_verdict,
            found=found,
            failures=[(result, id(result) in in_full) for result, _ in ordered],
            notes=notes,
            columns=columns,
            rows=rows,
            style=Markup(style),
            script=Markup(script),
            # Even if some text did escape, it could not run, fetch or restyle anything.
            policy=(
                f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}; "
                "img-src data:; base-uri 'none'; form-action 'none'"
            ),
        )
    )


def _templates(anchors: Anchors) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("harness.report", "page"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(text=text, overview=overview, charts=charts, maps=maps, causes=causes)
    environment.globals.update(anchor=anchors, most_differences=MOST_DIFFERENCES)
    environment.filters.update(log=_log, finding=_finding)
    return environment


def _visible(value: Any) -> Any:
    """Escaping stops markup. This shows control characters too, and those that would turn the text around."""
    if isinstance(value, float):
        return f"{value:.4g}"
    return value if isinstance(value, Markup | int) else text.printable(str(value))


def _log(output: str) -> str:
    output = text.without_colours(output)
    if len(output) <= _LONGEST_LOG:
        return output
    half = _LONGEST_LOG // 2
    return first_lines(output, half).removesuffix(CUT) + last_lines(output, half)


def _finding(difference: Difference) -> Markup:
    """What differs, without the name and the diagnosis, which the page sets apart."""
    words = str(difference).removeprefix(f"{difference.param} {difference.state}: ")
    escaped = escape(text.printable(words.removesuffix(f"; {difference.diagnosis}")))
    # A browser would break the line inside 5e-07.
    return Markup(re.sub(r"[\d.]+e-\d+", r'<span class="number">\g<0></span>', str(escaped)))


def _asset(name: str) -> str:
    return files("harness.report").joinpath("page", name).read_text(encoding="utf-8")


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
