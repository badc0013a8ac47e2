"""What a pickle gets in place of the classes and functions that it names, so that none of them runs."""

from __future__ import annotations

import codecs
import collections
import contextlib
import functools
from typing import Any

import numpy
import torch

from harness.formats.files.stored import Stored
from harness.state.values import ITSELF


class Plain:
    """The attributes of one of DeepSpeed's small classes, under that class's name."""

    source: tuple[str, str]


class Foreign:
    """Stands for any other pickled object. It keeps what the pickle does to it, and does nothing."""

    source: tuple[str, str]
    arguments: tuple[Any, ...]
    state: Any
    items: list[Any]
    entries: dict[Any, Any]

    def __new__(cls, *arguments: Any, **keywords: Any) -> Foreign:
        instance = super().__new__(cls)
        instance.arguments = (*arguments, keywords) if keywords else arguments
        instance.state, instance.items, instance.entries = None, [], {}
        return instance

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, item: Any) -> None:
        self.items.append(item)

    add = append

    def __call__(self, *arguments: Any) -> Foreign:
        return stand_in(Foreign, "builtins", "call")(self, *arguments)

    def __reduce__(self) -> Any:
        return type(self), self.arguments, self.state, iter(self.items), iter(self.entries.items())


@functools.cache
def stand_in(base: type, module: str, name: str) -> Any:
    module = module.replace("numpy.core", "numpy._core")  # NumPy 2 renamed it
    return type(name.rpartition(".")[2], (base,), {"source": (module, name), "__qualname__": name})


_SCALERS = "deepspeed.runtime.fp16.loss_scaler"
DynamicLossScaler = stand_in(Plain, _SCALERS, "DynamicLossScaler")
LossScaler = stand_in(Plain, _SCALERS, "LossScaler")
_FragmentAddress = stand_in(Plain, "deepspeed.utils.tensor_fragment", "fragment_address")
_WRAPPER_SUBCLASS = ("torch._utils", "_rebuild_wrapper_subclass")
_NUMPY_ARRAY = ("numpy._core.multiarray", "_reconstruct")
_NUMPY_SCALAR = ("numpy._core.multiarray", "scalar")


def _numpy_scalar(dtype: Any, content: Any = None) -> Any:
    """A schedule computed with NumPy leaves its scalars in the groups."""
    code = dtype.arguments[0] if isinstance(dtype, Foreign) and dtype.arguments else None
    if code not in ("f4", "f8", "i4", "i8", "b1") or not isinstance(content, bytes):
        return stand_in(Foreign, *_NUMPY_SCALAR)(dtype, content)
    return numpy.frombuffer(content, dtype=code)[0].item()


def _member(owner: Any, name: str) -> Any:
    """The pickle's way to name a class inside a class, or a bound method."""
    if isinstance(owner, type) and issubclass(owner, Foreign):
        return stand_in(Foreign, owner.source[0], f"{owner.source[1]}.{name}")
    return stand_in(Foreign, "builtins", "getattr")(owner, name)


def _with_attributes(tensor: Any, attributes: Any) -> Any:
    if isinstance(tensor, Stored):
        tensor.attributes = attributes or None
    elif isinstance(tensor, Foreign):  # a subclass that wraps other tensors has all its content there
        tensor.state = attributes
    return tensor


def _of_class(build: Any, kind: Any, arguments: Any, attributes: Any) -> Any:
    tensor = _with_attributes(build(*arguments), attributes)
    if isinstance(tensor, Stored):
        tensor.is_subclass = getattr(kind, "source", None) != ("torch", "Tensor")
    return tensor


_BUILTINS = {"set": set, "frozenset": frozenset, "complex": complex, "getattr": _member}
_BUILTINS |= dict.fromkeys(("bytes", "bytearray"), lambda content=b"": b"" + content)
_ALLOWED: dict[str, Any] = {
    **{".".join(known.source): known for known in (DynamicLossScaler, LossScaler, _FragmentAddress)},
    **{f"{module}.{name}": value for name, value in _BUILTINS.items() for module in ("builtins", "__builtin__")},
    **{f"torch.{name}": value for name, value in vars(torch).items() if isinstance(value, torch.dtype)},
    "deepspeed.runtime.zero.config.ZeroStageEnum": lambda stage: stage,
    "collections.OrderedDict": collections.OrderedDict,
    "collections.Counter": collections.Counter,
    "_codecs.encode": lambda text, _: codecs.encode(text, "latin1"),
    "numpy.core.multiarray.scalar": _numpy_scalar,
    "numpy._core.multiarray.scalar": _numpy_scalar,
    "torch.Size": torch.Size,
    "torch.device": torch.device,
    "torch._tensor._rebuild_from_type_v2": _of_class,
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *rest: _with_attributes(data, rest[-1]),
}


def find(module: str, name: str) -> Any:
    found = _ALLOWED.get(f"{module}.{name}") or stand_in(Foreign, module, name)
    # A pickle can set attributes on whatever it names, so it gets a wrapper of its own and not the real thing.
    is_ours = isinstance(found, type) and issubclass(found, Plain | Foreign)
    return functools.partial(found) if callable(found) and not is_ours else found


def holds_foreign(value: Any) -> bool:
    if isinstance(value, dict | list | tuple | set | frozenset | collections.deque):
        return any(map(holds_foreign, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Foreign) or (isinstance(value, type) and issubclass(value, Foreign))


def as_array(value: Any) -> Any:
    """The NumPy array or scalar of numbers that `value` stands for, or else `value`."""
    if isinstance(value, Foreign) and value.source in (_NUMPY_ARRAY, _NUMPY_SCALAR):
        with contextlib.suppress(TypeError, ValueError, AttributeError, LookupError):
            if value.source == _NUMPY_ARRAY:
                _, shape, described, by_column, content = value.state
            else:
                (described, content), shape, by_column = value.arguments, (), False
            dtype = numpy.dtype(described.state[1] + described.arguments[0])
            if dtype.kind in "biuf":
                return numpy.frombuffer(content, dtype).reshape(shape, order="F" if by_column else "C")
    return value


def with_tensors(value: Any) -> Any:
    """A copy of a small value, in which every tensor has been read."""
    return _Copier(decode=False).copy(value)


def as_saved(value: Any) -> Any:
    """A copy of a small value that looks as it did in the run: with its tensors, arrays and standard containers."""
    return _Copier(decode=True).copy(value)


def rebuilt(value: Any) -> Any:
    """Like `as_saved`, for a value that is to be saved again: a deque stays one."""
    return _Copier(decode=True, is_to_be_saved=True).copy(value)


class _Copier:
    def __init__(self, decode: bool, is_to_be_saved: bool = False) -> None:
        self.decode, self.is_to_be_saved = decode, is_to_be_saved
        self.copies: dict[int, Any] = {}  # so that a cycle ends

    def copy(self, value: Any) -> Any:
        if id(value) in self.copies:
            return self.copies[id(value)]
        if isinstance(value, Stored):
            if self.decode and not self.is_to_be_saved and value.is_subclass and value.attributes:
                return {ITSELF: value.read(), "attributes": self.copy(value.attributes)}  # as a snapshot has it
            return value.read()
        if type(value) is tuple:
            return tuple(map(self.copy, value))
        if isinstance(value, list):
            return self._filled(value, [], items=value)
        if isinstance(value, dict):
            return self._filled(value, type(value)(), entries=value)
        if not isinstance(value, Foreign):
            return value
        if self.decode and value.source == ("collections", "deque"):
            empty: Any = collections.deque(*value.arguments) if self.is_to_be_saved else []
            return self._filled(value, empty, items=value.items)
        if self.decode and value.source == ("collections", "defaultdict"):
            return self._filled(value, {}, entries=value.entries)
        if self.decode and (array := as_array(value)) is not value:
            return array
        if self.decode and value.source == _WRAPPER_SUBCLASS:  # as an object of its own class
            twin = self._filled(value, stand_in(Foreign, *value.arguments[0].source)())
            twin.state = self.copy(value.state)
            return twin
        twin = self._filled(value, type(value)(), value.items, value.entries)
        twin.arguments, twin.state = self.copy(value.arguments), self.copy(value.state)
        return twin

    def _filled(self, original: Any, twin: Any, items: Any = (), entries: Any = None) -> Any:
        self.copies[id(original)] = twin
        for item in items:
            twin.append(self.copy(item))
        for key, item in (entries or {}).items():
            twin[key] = self.copy(item)
        return twin
