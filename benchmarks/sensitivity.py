"""Finds the smallest error in a step, and in the clip factor, that the `reference` check catches.

python benchmarks/sensitivity.py
"""

import bisect
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from fixtures.faults import ladder
from fixtures.faults.fault import run
from harness.runner.session import Session

ERRORS = [digit * 10.0**power for power in range(-7, 0) for digit in (1, 2, 5)]
LADDERS = {"AdamW's step": ladder.adamw, "Muon's step": ladder.muon, "the clip factor": ladder.clip}
AIMS = {"fp32": 0.001, "bf16": 0.05}


def smallest_caught(session: Session, fault: ladder.Ladder, precision: str) -> float | None:
    def is_caught(error: float) -> bool:
        result = run(session, fault.scenario(precision, error))
        if result.crash or result.verdict == "error":
            raise SystemExit(f"{fault.name} in {precision} did not run: {result.crash or result.reason}")
        return any(check.name == "reference" for check in result.failed_checks)

    if is_caught(0):
        raise SystemExit(f"{fault.name} in {precision} fails with no error planted")
    rung = bisect.bisect_left(ERRORS, True, key=is_caught)
    return ERRORS[rung] if rung < len(ERRORS) else None


def percent(error: float | None) -> str:
    return "none" if error is None else f"{error:.5%}"[:-1].rstrip("0").rstrip(".") + "%"


def main() -> int:
    print(f"| smallest error caught in | {' | '.join(AIMS)} |\n|---|{'---:|' * len(AIMS)}")
    meets_aims = True
    with (
        tempfile.TemporaryDirectory() as work,
        Session(work=Path(work), keep_failed=False, find_cures=False) as session,
    ):
        for title, fault in LADDERS.items():
            found = {precision: smallest_caught(session, fault, precision) for precision in AIMS}
            meets_aims &= all(error is not None and error <= AIMS[precision] for precision, error in found.items())
            print(f"| {title} | {' | '.join(map(percent, found.values()))} |", flush=True)
    print(f"| aim | {' | '.join(map(percent, AIMS.values()))} |")
    print(f"\nErrors tried: 1, 2 and 5 times each power of ten from {percent(ERRORS[0])} to {percent(ERRORS[-1])}.")
    return 0 if meets_aims else 1


if __name__ == "__main__":
    sys.exit(main())
