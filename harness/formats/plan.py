"""What a conversion is going to write, whatever the format."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from harness.formats.files import integrity
from harness.formats.universal.destination import Ownership
from harness.formats.universal.ownership import Claim

Job = tuple[Callable[[], object], int]  # with a measure of its work
RunJobs = Callable[[str, list[Job]], None]  # under the name of a stage


@dataclass
class ConversionPlan:
    ownership: Ownership
    claim: Claim
    checks: list[Job]  # of the input's CRCs
    write: Callable[[Path, RunJobs], None]  # fills an empty folder
    notes: list[str] = field(default_factory=list)  # what does not cross, for warnings
    other_inputs: list[Path] = field(default_factory=list)  # the files that it reads beside the checkpoint's own


def crc_checks(files: Iterable[Path]) -> list[Job]:
    return [(functools.partial(integrity.verify, file), file.stat().st_size) for file in files]
