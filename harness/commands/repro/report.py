"""The few lines that go with a script into an upstream issue."""

from __future__ import annotations

from typing import Any

from harness.commands.repro.script import SCRIPT
from harness.commands.repro.search import Reproduction
from harness.report.markdown import code_block
from harness.report.text import joined, one_line, plural

REPORT = "report.md"
_LONGEST_LINE = 400
_PACKAGES = {"deepspeed": "DeepSpeed", "accelerate": "Accelerate", "transformers": "Transformers", "torch": "torch"}


def lines(found: Reproduction, versions: dict[str, Any]) -> list[str]:
    script = found.files[SCRIPT]
    used = [f"{name} {versions[package]}" for package, name in _PACKAGES.items() if f"\nimport {package}" in script]
    facts = [
        found.title,
        found.claim,
        "",
        *found.verdict,
        "",
        f"Versions: {', '.join(used)}, Python {versions['python']}, on a CPU",
    ]
    if found.link:
        facts.append(f"See also: {found.link}")
    return [one_line(line, _LONGEST_LINE) for line in (facts if found.title else facts[1:])]


def proof(found: Reproduction) -> str:
    if found.without_setup:
        return "It exits with 1 on these versions, and with 0 if the first line of each run is left out."
    if not found.cure:
        return "It exits with 1 on these versions. No fix is known, so it has not been seen to exit with 0."
    fixes = f"{plural(len(found.cure), 'fix', 'fixes')} {joined([f'`{fix}`' for fix in found.cure])}"
    return f"It exits with 1 on these versions, and with 0 under optim-roundtrip's {fixes}."


def render(found: Reproduction, versions: dict[str, Any]) -> str:
    """The scenario's words stand only in the code block, where no markup is made of them."""
    block = code_block("\n".join(lines(found, versions)))
    return f"{block}\n\nTo see it, run `python {SCRIPT}`, which starts its own ranks.\n{proof(found)}\n"
