"""Turns any Python value into lists, dicts, numbers and text, which compare by content in any process."""

from __future__ import annotations

import enum
import types
from collections import deque
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import numpy
import torch

ITSELF = ""  # the key of a tensor's elements beside its attributes. That part keeps the tensor's name
_PICKLE_PROTOCOL = 4
_DEEPEST = 60


class Unreadable(str):
    """Stands for a value whose content cannot be read, and says what it is. A comparison names it as left out."""


def plain(value: Any, elsewhere: Container[int] = ()) -> Any:
    """An object of another class becomes a dict of its class's name and all that pickling it would save.

    `elsewhere` has the ids of objects that are compared on their own, such as the optimizer that a scheduler points to.
    """
    return _ValueReader(_as_list, elsewhere).read(value)


def parts_of(name: str, value: Any, elsewhere: Container[int] = ()) -> Iterator[tuple[str, Any]]:
    """Each tensor inside `value` as it is, and the rest of it in plain form, under dotted names."""
    return _split(name, _ValueReader(lambda tensor: tensor, elsewhere).read(value))


def wraps_tensors(value: Any) -> bool:
    """Whether it only looks like a tensor and keeps its content in others, as torchao's 8-bit states do."""
    return isinstance(value, torch.Tensor) and hasattr(value, "__tensor_flatten__")


def own_attributes(value: Any) -> Any:
    """What torch would save of a tensor subclass beside its elements. Engines mark parameters and plain tensors."""
    is_subclass = isinstance(value, torch.Tensor) and type(value) is not torch.Tensor
    if not is_subclass or isinstance(value, torch.nn.Parameter) or wraps_tensors(value):
        return None
    return torch._utils._get_obj_state(value)


def leaves(value: Any) -> Iterator[Any]:
    """All that is no list or dict in a plain value."""
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def _split(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list | dict) and any(isinstance(leaf, torch.Tensor) for leaf in leaves(value)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _split(name if key == ITSELF else f"{name}.{key}", item)
    else:
        yield name, value


def _as_list(tensor: torch.Tensor) -> Any:
    if tensor.is_meta:
        return Unreadable("<a tensor on the meta device>")
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).tolist()


class _ValueReader:
    def __init__(self, read_tensor: Callable[[torch.Tensor], Any], elsewhere: Container[int]) -> None:
        self.read_tensor, self.elsewhere = read_tensor, elsewhere
        self.enclosing: list[int] = []

    def read(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str, Unreadable):
            return value
        if id(value) in self.elsewhere:
            return "<a part of the engine>"
        if id(value) in self.enclosing:
            return f"<the value at depth {self.enclosing.index(id(value))}>"
        if len(self.enclosing) > _DEEPEST:
            return Unreadable(f"<a {type(value).__name__} nested too deeply>")
        self.enclosing.append(id(value))
        try:
            return self._content(value)
        except Exception:  # the user's class may refuse in any way, as a lock or an open file does
            return Unreadable(f"<{type(value).__name__}>")
        finally:
            self.enclosing.pop()

    def _content(self, value: Any) -> Any:
        if wraps_tensors(value):  # named as the attributes that a pickle of it has
            attributes = {name: getattr(value, name) for name in value.__tensor_flatten__()[0]} | vars(value)
            return {"class": type(value).__qualname__} | {name: self.read(own) for name, own in attributes.items()}
        if attributes := own_attributes(value):
            content = self.read_tensor(value.detach().as_subclass(torch.Tensor))
            return {ITSELF: content, "attributes": self.read(attributes)}
        if isinstance(value, torch.Tensor):
            return self.read_tensor(value.detach())
        if isinstance(value, numpy.ndarray | numpy.generic):
            listed = value.tolist()
            return repr(listed) if isinstance(listed, numpy.generic) else self.read(listed)  # a long double stays one
        if isinstance(value, enum.Enum):
            return self.read(value.value)
        if isinstance(value, torch.device):
            return value.type  # its index is the rank's
        if isinstance(value, bytes | bytearray | complex | torch.dtype | numpy.dtype):
            return str(value)
        if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType | types.ModuleType):
            return _named(value)
        content = self._builtin_content(value)
        if content is None:
            return self._pickled_content(value)
        of_subclass = getattr(value, "__dict__", None)
        if of_subclass and of_subclass is not value:
            return {"content": content, "attributes": self.read(of_subclass)}
        return content

    def _builtin_content(self, value: Any) -> Any:
        if isinstance(value, dict | types.MappingProxyType):
            return self._mapping(value)
        if isinstance(value, set | frozenset):
            return sorted(map(self.read, value), key=repr)
        if isinstance(value, list | tuple | deque):
            return [self.read(item) for item in value]
        return next((kind(value) for kind in (int, float, str) if isinstance(value, kind)), None)

    def _mapping(self, mapping: Mapping[Any, Any]) -> Any:
        names = [str(self.read(key)) for key in mapping if not isinstance(key, torch.Tensor)]
        if len(set(names)) == len(mapping):
            return {name: self.read(item) for name, item in zip(names, mapping.values(), strict=True)}
        return [[self.read(key), self.read(item)] for key, item in mapping.items()]

    def _pickled_content(self, value: Any) -> Any:
        recipe = value.__reduce_ex__(_PICKLE_PROTOCOL)
        if isinstance(recipe, str):
            return recipe
        _, arguments, attributes, items, pairs = (*recipe, None, None, None)[:5]
        saved = {
            "arguments": [argument for argument in arguments or () if argument is not type(value)],
            "items": list(items or ()),
            "entries": dict(pairs or ()),
        }
        content = {"class": type(value).__qualname__} | {key: self.read(part) for key, part in saved.items() if part}
        if type(attributes) is dict and not attributes.keys() & content.keys():
            return content | {str(name): self.read(attribute) for name, attribute in attributes.items()}
        return content if attributes is None else content | {"state": self.read(attributes)}


def _named(value: Any) -> str:
    """Pickling saves a function or a class by its name, which says nothing of a lambda or a closure."""
    name = getattr(value, "__qualname__", value.__name__)
    owner = getattr(value, "__self__", None)
    is_anonymous = isinstance(value, types.FunctionType) and "<" in name
    is_bound = owner is not None and not isinstance(owner, types.ModuleType | type)
    return Unreadable(f"<function {name}>") if is_anonymous or is_bound else f"<{name}>"
