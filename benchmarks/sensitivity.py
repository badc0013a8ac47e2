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

ERRORS = [float(f"{digit}e{power}") for power in range(-7, 0) for digit in (1, 2, 5)]
AIMS = {"fp32": 0.001, "bf16": 0.05}


def smallest_caught(session: Session, fault: ladder.Ladder, kernels: str, precision: str) -> float | None:
    title = f"{fault.name} in {precision} on {kernels} kernels"

    def is_caught(error: float) -> bool:
        result = run(session, fault.scenario(precision, error, kernels))
        if result.crash or result.verdict == "error":
            raise SystemExit(f"{title} did not run: {result.crash or result.reason}")
        return any(check.name == "reference" for check in result.failed_checks)

    if is_caught(0):
        raise SystemExit(f"{title} fails with no error planted")
    rung = bisect.bisect_left(ERRORS, True, key=is_caught)
    return ERRORS[rung] if rung < len(ERRORS) else None


def percent(error: float | None) -> str:
    return "none" if error is None else f"{error:.5%}"[:-1].rstrip("0").rstrip(".") + "%"


def main() -> int:
    columns = ladder.COLUMNS
    print(f"| smallest error caught in | {' | '.join(map(' '.join, columns))} |\n|---|{'---:|' * len(columns)}")
    aims = [AIMS[precision] for _, precision in columns]
    meets_aims = True
    with (
        tempfile.TemporaryDirectory() as work,
        Session(work=Path(work), keep_failed=False, find_cures=False) as session,
    ):
        for fault in ladder.LADDERS:
            found = [smallest_caught(session, fault, *column) for column in columns]
            meets_aims &= all(error is not None and error <= aim for error, aim in zip(found, aims, strict=True))
            print(f"| {fault.title} | {' | '.join(map(percent, found))} |", flush=True)
    print(f"| aim | {' | '.join(map(percent, aims))} |")
    print(f"\nErrors tried: 1, 2 and 5 times each power of ten from {percent(ERRORS[0])} to {percent(ERRORS[-1])}.")
    return 0 if meets_aims else 1


if __name__ == "__main__":
    sys.exit(main())
