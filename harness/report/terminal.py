"""Live progress and results in a terminal. In a log it is one line for each case, with nothing redrawn."""

from __future__ import annotations

import threading
import time

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.text import Text

from harness.report import text
from harness.results import Report, Result
from harness.runner.suite import Listener
from harness.scenario.cases import Case

_STYLES = {"passed": "green", "failed": "bold red", "error": "bold magenta", "xfailed": "yellow", "skipped": "yellow"}
_COMMANDS = ("replay: ", "logs and checkpoints: ")  # never wrapped, so that they can be copied


class Terminal(Listener):
    def __init__(self, console: Console | None = None) -> None:
        self.console = console or Console(highlight=False)
        self.total = self.done = 0
        self.stages: dict[str, str] = {}
        self.started = time.monotonic()
        self._lock = threading.Lock()
        self._live = Live(console=self.console, transient=True, refresh_per_second=4, get_renderable=self._progress)

    def __enter__(self) -> Terminal:
        if self.console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.console.is_terminal:
            self._live.stop()

    def began(self, cases: list[Case]) -> None:
        self.total += len(cases)

    def stage(self, case: Case | None, stage: str) -> None:
        if case:
            self.stages.pop("", None)
        elif stage.startswith("compiling") and not self.console.is_terminal:
            self.say(stage, "dim")
        self.stages[case.name if case else ""] = stage

    def finished(self, case: Case, result: Result) -> None:
        with self._lock:
            self.done += 1
            self.stages.pop(case.name, None)
            line = Text.assemble((f"{result.verdict:<8}", _STYLES[result.verdict]), text.printable(result.name))
            self.console.print(line.append(f"  {result.seconds:.1f}s", "dim"), soft_wrap=True)
            if headline := text.headline(result):
                self.say(headline[:300], "dim", indent=8)
            for warning in result.warnings:
                self.say(f"note: {warning}", "yellow", indent=8)

    def summary(self, report: Report) -> None:
        for result in report.results:
            if result.verdict in ("failed", "error"):
                self.say("")
                self.say(f"{result.file}:{result.line}: {result.name}", _STYLES[result.verdict])
                self.lines(text.failure_lines(result), indent=2)
        elements = sum(check.elements for result in report.results for check in result.checks)
        environment = report.environment
        stack = f" on DeepSpeed {environment['deepspeed']} ({environment['device']})" if environment else ""
        self.say("")
        self.say(
            f"{text.tally(report)} in {time.monotonic() - self.started:.1f}s; {elements:,} elements compared{stack}",
            "bold green" if report.passed else "bold red",
        )

    def lines(self, lines: list[str], indent: int = 0) -> None:
        for line in lines:
            if line.startswith(_COMMANDS):
                self.console.print(Text(" " * indent + text.printable(line)), soft_wrap=True)
            else:
                own = len(line) - len(line.lstrip(" "))
                self.say(line[own:], "bold" if line.startswith("cure: ") else "", indent + own)

    def say(self, line: str, style: str = "", indent: int = 0) -> None:
        """Wraps under its own indent on a screen. A log keeps one line, so that it can be searched."""
        if self.console.is_terminal:
            self.console.print(Padding(Text(text.printable(line), style), (0, 0, 0, indent), expand=False))
        else:
            self.console.print(Text(" " * indent + text.printable(line), style), soft_wrap=True)

    def _progress(self) -> RenderableType:
        rows = [f"{name}: {stage}" if name else stage for name, stage in list(self.stages.items())]
        rows.append(f"{self.done} of {self.total} done, {time.monotonic() - self.started:.0f}s")
        return Group(*(Text(text.printable(row), "dim", no_wrap=True, overflow="ellipsis") for row in rows))
