"""Plants every fault of fixtures/faults in a real engine, and prints how many the right check caught.

python benchmarks/planted.py [WORD...]      only the runs whose NAME-PRECISION-KERNELS contains one of the words
"""

import itertools
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from fixtures.faults import CONTROLS, FAULTS
from fixtures.faults.fault import KERNELS, run
from harness.runner.session import Session

COLUMNS = list(itertools.product(KERNELS, ("fp32", "bf16", "fp16")))


def main(words: list[str]) -> int:
    runs = [
        (fault, kernels, precision)
        for fault in FAULTS
        for kernels, precision in itertools.product(fault.kernels, fault.precisions)
        if any(word in f"{fault.name}-{precision}-{kernels}" for word in words or [""])
    ]
    if not runs:
        print(f"no fault's name contains {' or '.join(words)}", file=sys.stderr)
        return 2
    used = [(fault.host, kernels, precision) for fault, kernels, precision in runs]
    controls = [(name, *column) for name in CONTROLS for column in COLUMNS if (CONTROLS[name], *column) in used]
    planted, caught, problems = Counter(), Counter(), []

    def report(problem: str) -> None:
        problems.append(problem)
        print(problem, file=sys.stderr, flush=True)

    with (
        tempfile.TemporaryDirectory() as work,
        Session(work=Path(work), keep_failed=False, find_cures=False) as session,
    ):
        for fault, kernels, precision in runs:
            if miss := fault.miss(run(session, fault.scenario(precision, kernels))):
                report(f"MISSED {fault.name} in {precision} on {kernels} kernels: {miss}")
            for area in (fault.area, "all"):
                planted[area, kernels, precision] += 1
                caught[area, kernels, precision] += not miss
        misses = len(problems)
        for name, kernels, precision in controls:
            result = run(session, CONTROLS[name] | {"precision": precision, "kernels": kernels})
            if result.verdict != "passed":
                cause = result.crash or result.failed_checks or result.reason
                report(f"FALSE ALARM on {name} in {precision} on {kernels} kernels: {cause}")
    print(f"| caught / planted | {' | '.join(map(' '.join, COLUMNS))} |\n|---|{'---:|' * len(COLUMNS)}")
    for area in [*dict.fromkeys(fault.area for fault, *_ in runs), "all"]:
        keys = [(area, *column) for column in COLUMNS]
        cells = [f"{caught[key]} / {planted[key]}" if planted[key] else "" for key in keys]
        print(f"| {area} | {' | '.join(cells)} |")
    distinct = len({fault.name for fault, *_ in runs})
    passed = len(controls) - (len(problems) - misses)
    print(f"\n{distinct} distinct faults. {passed} of {len(controls)} unplanted controls passed.")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
