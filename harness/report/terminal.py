"""Live progress and results in a terminal. In a log nothing is redrawn."""

from __future__ import annotations

import contextlib
import textwrap
import threading
import time

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from harness.report import causes, overview, text
from harness.report.progress import Progress
from harness.results import Report, Result
from harness.runner.suite import Listener
from harness.scenario.cases import Case

_STYLES = {"passed": "green", "failed": "bold red", "error": "bold magenta", "xfailed": "yellow", "skipped": "yellow"}
_COMMANDS = ("replay: ", "logs and checkpoints: ")  # never wrapped, so that they can be copied
_SECONDS_BETWEEN_LOOKS = 1.0
_CASES_OF_A_CAUSE = 5


class Terminal(Listener):
    def __init__(self, console: Console | None = None) -> None:
        self.console = console or Console(highlight=False)
        # CI jobs set FORCE_COLOR, which makes a log count as a terminal. It gets colours, and nothing redrawn.
        self._is_screen = self.console.is_interactive and self.console.file.isatty()
        self.total = self.done = 0
        self._progress = Progress()
        self.started = time.monotonic()
        self._lock = threading.Lock()
        self._live = Live(console=self.console, transient=True, refresh_per_second=4, get_renderable=self._display)
        self._closing = threading.Event()
        self._logger = threading.Thread(target=self._log_long_cases, daemon=True)

    def __enter__(self) -> Terminal:
        if self._is_screen:
            self._live.start()
        else:
            self._logger.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_screen:
            self._live.stop()
        else:
            self._closing.set()
            self._logger.join()

    def began(self, cases: list[Case]) -> None:
        self.total += len(cases)
        self._progress = Progress()  # a run that broke off has left its cases there

    def stage(self, case: Case | None, stage: str) -> None:
        if case:
            self.advance(case.name, stage)
            return
        self._progress.prepare(stage)
        if stage.startswith("compiling") and not self._is_screen:
            self.say(stage, "dim")

    def advance(self, name: str, stage: str) -> None:
        self._progress.advance(name, stage)

    def finished(self, case: Case, result: Result) -> None:
        self.show(result)

    def show(self, result: Result) -> None:
        with self._lock:
            self.done += 1
            self._progress.finish(result.name)
            line = Text.assemble((f"{result.verdict:<8}", _STYLES[result.verdict]), text.one_line(result.name))
            self.console.print(line.append(f"  {result.seconds:.1f}s", "dim"), soft_wrap=True)
            if headline := text.headline(result):
                self.say(text.one_line(headline, 300), "dim", indent=8)
            for note in text.notes(result):
                self.say(f"note: {note}", "yellow", indent=8)

    def summary(self, report: Report) -> None:
        failures = overview.failures(report)
        found = causes.causes_of(failures)
        if len(failures) > 1:
            self._causes(failures, found)
        self._failures(found)
        self.say("")
        if len(failures) > 1:  # the end of a long log is what gets read, so it says what needs doing
            self._fixes(failures, found)
        if noted := sum(result.verdict == "passed" and bool(text.notes(result)) for result in report.results):
            self.say(f"{text.counted(noted, 'passing case')} with a note above, on what was not proved", "yellow")
        if report.interrupted and self.total > len(report.results):
            self.say(f"{self.total - len(report.results)} of {self.total} cases did not finish", "yellow")
        stack = text.one_line(overview.stack(report))
        on_stack = f" on {stack}" if stack else ""
        self.say(
            f"{text.tally(report)} in {time.monotonic() - self.started:.1f}s; "
            f"{overview.elements(report):,} elements compared{on_stack}",
            "bold green" if report.passed else "bold red",
        )

    def _causes(self, failures: list[Result], found: list[causes.Cause]) -> None:
        self.say("")
        self.say(f"{causes.heading(failures, found)}:", "bold")
        width = len(str(len(found[0].results))) + 2
        for cause in found:
            self.say(f"{len(cause.results):>{width}}  {text.one_line(cause.title, 300)}", _STYLES[cause.verdict])
            facts = [cause.where, *(f"fix: {' + '.join(fixes)}{share}" for fixes, share in cause.remedies)]
            names = [result.name for result in cause.results]
            if len(names) > _CASES_OF_A_CAUSE:
                names[_CASES_OF_A_CAUSE - 1 :] = [f"and {len(names) - _CASES_OF_A_CAUSE + 1:,} more"]
            for fact in filter(None, [*facts, f"{text.plural(len(names), 'case')}: {', '.join(names)}"]):
                self.say(text.one_line(fact), indent=width + 2)

    def _failures(self, found: list[causes.Cause]) -> None:
        """By cause. The first of each is told in full."""
        for result, told in causes.in_order(found):
            self.say("")
            self._verbatim(text.one_line(f"{result.file}:{result.line}: {result.name}"), _STYLES[result.verdict])
            self.lines(text.brief_lines(result, told) if told else text.failure_lines(result), indent=2)

    def _fixes(self, failures: list[Result], found: list[causes.Cause]) -> None:
        needed = causes.needed_fixes(failures)
        self.say(causes.heading(failures, found) + (". The failures that need each fix:" if needed else ""), "bold")
        width = len(str(len(failures))) + 2
        for fix, count in needed:
            self.say(f"{count:>{width}}  {text.one_line(fix)}")
        if needed and (rest := causes.without_cure(failures)):
            self.say(f"{rest:>{width}}  (no fix was found)")

    def lines(self, lines: list[str], indent: int = 0) -> None:
        for line in lines:
            if isinstance(line, text.Quoted) or line.startswith(_COMMANDS):
                self._verbatim(" " * indent + text.one_line(line))
            else:
                own = len(line) - len(line.lstrip(" "))
                self.say(line[own:], "bold" if line.startswith("cure: ") else "", indent + own)

    def say(self, line: str, style: str = "", indent: int = 0) -> None:
        """Wraps under its own indent on a screen. A log keeps one line, so that it can be searched."""
        rows = [" " * indent + row if row else "" for row in text.printable(line).split("\n")]
        if self._is_screen:
            rows = [part for row in rows for part in self._wrapped(row)]
        self._verbatim("\n".join(rows), style)

    def _wrapped(self, row: str) -> list[str]:
        """Never inside a word: a path or a name that is broken cannot be clicked or copied."""
        indent = len(row) - len(row.lstrip(" "))
        hanging = " " * min(indent + 2, self.console.width // 2)
        wrapper = textwrap.TextWrapper(
            self.console.width, subsequent_indent=hanging, break_long_words=False, break_on_hyphens=False
        )
        parts = wrapper.wrap(row) or [""]
        return [" " * indent + parts[0].lstrip(" "), *parts[1:]]  # textwrap drops the indent of an overlong word

    def _verbatim(self, line: str, style: str = "") -> None:
        self.console.print(Text(line, style), soft_wrap=True)

    def _log_long_cases(self) -> None:
        """By the clock, since one stage can take minutes."""
        with contextlib.suppress(OSError):  # the run's own next line meets it too, and reports it
            while not self._closing.wait(_SECONDS_BETWEEN_LOOKS):
                with self._lock:
                    for line in self._progress.due_lines():
                        self._verbatim(line, "dim")

    def _display(self) -> RenderableType:
        rows = self._progress.rows(self.console.width)
        rows.append(f"{self.done} of {self.total} done, {time.monotonic() - self.started:.0f}s")
        return Group(*(Text(row, "dim", no_wrap=True, overflow="ellipsis") for row in rows))
