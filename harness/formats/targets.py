"""What a conversion is asked to write. It needs no torch, so that a wrong flag is refused at once."""

from __future__ import annotations

import re
from dataclasses import dataclass

from harness.errors import InputError
from harness.formats.universal.dialect import wants_one_dialect

FORMATS = ("universal", "dcp", "safetensors")
DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_SHARD_SIZE = 5 * 10**9  # bytes
_UNITS = {"": 1, "B": 1, "KB": 10**3, "MB": 10**6, "GB": 10**9, "KIB": 1 << 10, "MIB": 1 << 20, "GIB": 1 << 30}


@dataclass(frozen=True)
class Target:
    format: str
    keys: str | None
    dtype: str | None  # as torch names it
    with_optimizer: bool
    shard_size: int
    one_dialect: bool  # of a universal checkpoint


def target_of(
    to: str,
    keys: str | None,
    dtype: object,
    with_optimizer: bool,
    max_shard_size: int | str | None,
    for_deepspeed: str | None,
) -> Target:
    if to not in FORMATS:
        raise InputError(f"to: {to!r} is none of {', '.join(FORMATS)}")
    if keys is not None and to != "dcp":
        raise InputError("keys: only a conversion to dcp has a choice of keys")
    if for_deepspeed is not None and to != "universal":
        raise InputError("for_deepspeed: only a conversion to universal takes it")
    given = {"dtype": dtype is not None, "with_optimizer": with_optimizer, "max_shard_size": max_shard_size is not None}
    if to != "safetensors" and (option := next(filter(given.get, given), None)):
        raise InputError(f"{option}: only a conversion to safetensors takes it")
    one_dialect = to == "universal" and wants_one_dialect(for_deepspeed)
    return Target(to, keys, _dtype(dtype), with_optimizer, _size(max_shard_size), one_dialect)


def _dtype(given: object) -> str | None:
    name = DTYPES.get(str(given), str(given).removeprefix("torch."))
    if given is not None and name not in DTYPES.values():
        raise InputError(f"dtype: {given!r} is none of {', '.join(DTYPES)}")
    return None if given is None else name


def _size(given: int | str | None) -> int:
    if given is None:
        return _SHARD_SIZE
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) ?([A-Z]*)", str(given).upper())
    if not match or match[2] not in _UNITS or not float(match[1]):
        raise InputError(f"max_shard_size: {given!r} is no size. Give bytes, or a size such as 5GB")
    return int(float(match[1]) * _UNITS[match[2]])
