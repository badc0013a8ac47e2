"""What the user asked to have verified."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from harness.errors import InputError

STEPS = 3
GIVE_UP = 1000
TIMEOUT = 600.0


@dataclass
class Request:
    command: list[str]
    resume: list[str] | None = None
    at: int = 1
    steps: int = STEPS
    fixes: list[str] = field(default_factory=list)
    give_up: int = GIVE_UP
    timeout: float = TIMEOUT
    work: Path | None = None

    def __post_init__(self) -> None:
        for name, words in (("the command", self.command), ("the resume command", self.resume)):
            if words is not None and not any("{out}" in word for word in words):
                raise InputError(
                    f"{name} must have {{out}} where it names its output folder, so that no real run is touched"
                )
        for placeholder in ("{checkpoint}", "{step}"):
            if any(placeholder in word for word in self.command):
                raise InputError(f"{placeholder} belongs in the resume command: at first, nothing has been saved")
        for name, number in (("at", self.at), ("steps", self.steps), ("give_up", self.give_up)):
            if number < 1:
                raise InputError(f"{name} must be at least 1, not {number}")
        if not self.timeout > 0:
            raise InputError(f"timeout must be above 0, not {self.timeout}")

    @property
    def script(self) -> str:
        return next((word for word in self.command if word.endswith(".py")), self.command[0])

    @property
    def name(self) -> str:
        return Path(self.script).name

    def replay(self) -> str:
        words = ["roundtrip", "verify"]
        options = {
            "--resume": (" ".join(map(_quoted, self.resume or [])), ""),
            "--at": (self.at, 1),
            "--steps": (self.steps, STEPS),
            "--fixes": (",".join(self.fixes), ""),
            "--give-up": (self.give_up, GIVE_UP),
            "--timeout": (self.timeout, TIMEOUT),
        }
        for option, (value, default) in options.items():
            if value != default:
                words += [option, str(value)]
        return shlex.join([*words, "--", *self.command])


def _quoted(word: str) -> str:
    """No shell reads the resume command, so braces need no quotes there."""
    plain = word.replace("{", "_").replace("}", "_")
    return word if shlex.quote(plain) == plain else shlex.quote(word)


def words_of(command: str | Sequence[object]) -> list[str]:
    if not isinstance(command, str):
        return [str(word) for word in command]
    try:
        return shlex.split(command)
    except ValueError as error:
        raise InputError(f"{command!r} cannot be split into words: {str(error).lower()}") from None


def filled(words: list[str], **places: object) -> list[str]:
    """Any other braces, such as those of a JSON argument, stay."""
    for name, value in places.items():
        words = [word.replace(f"{{{name}}}", str(value)) for word in words]
    return words
