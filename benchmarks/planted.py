"""Plants every fault of fixtures/faults in a real engine, and prints how many the right check caught.

python benchmarks/planted.py [WORD...]      only the faults whose name and precision contain one of the words
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from fixtures.faults import FAULTS
from fixtures.faults.fault import run
from fixtures.faults.hosts import HOSTS
from harness.runner.session import Session

PRECISIONS = ("fp32", "bf16", "fp16")


def main(words: list[str]) -> int:
    runs = [(fault, precision) for fault in FAULTS for precision in fault.precisions]
    runs = [(f, precision) for f, precision in runs if any(word in f"{f.name}-{precision}" for word in words or [""])]
    if not runs:
        print(f"no fault's name contains {' or '.join(words)}", file=sys.stderr)
        return 2
    controls = [
        (name, p) for name in HOSTS for p in PRECISIONS if any((f.host, q) == (HOSTS[name], p) for f, q in runs)
    ]
    planted, caught, problems = Counter(), Counter(), []

    def report(problem: str) -> None:
        problems.append(problem)
        print(problem, file=sys.stderr, flush=True)

    with (
        tempfile.TemporaryDirectory() as work,
        Session(work=Path(work), keep_failed=False, find_cures=False) as session,
    ):
        for fault, precision in runs:
            if miss := fault.miss(run(session, fault.scenario(precision))):
                report(f"MISSED {fault.name} in {precision}: {miss}")
            for area in (fault.area, "all"):
                planted[area, precision] += 1
                caught[area, precision] += not miss
        misses = len(problems)
        for name, precision in controls:
            if (result := run(session, HOSTS[name] | {"precision": precision})).verdict != "passed":
                report(f"FALSE ALARM on {name} in {precision}: {result.crash or result.failed_checks or result.reason}")
    print(f"| caught / planted | {' | '.join(PRECISIONS)} |\n|---|{'---:|' * len(PRECISIONS)}")
    for area in [*dict.fromkeys(fault.area for fault, _ in runs), "all"]:
        cells = [f"{caught[area, p]} / {planted[area, p]}" if planted[area, p] else "" for p in PRECISIONS]
        print(f"| {area} | {' | '.join(cells)} |")
    distinct = len({fault.name for fault, _ in runs})
    passed = len(controls) - (len(problems) - misses)
    print(f"\n{distinct} distinct faults. {passed} of {len(controls)} unplanted controls passed.")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
