"""Reads and writes DeepSpeed's files without importing DeepSpeed and without running anything that they name."""

from __future__ import annotations

import codecs
import collections
import functools
import io
import pickle
import threading
import types
from pathlib import Path
from typing import Any

import numpy
import torch

from harness.checkpoint import integrity
from harness.errors import CheckpointError


class Plain:
    """The attributes of one of DeepSpeed's small classes, under that class's name."""

    source: tuple[str, str]


class Foreign:
    """Stands for any other pickled object. It accepts what the pickle does to it, and does nothing."""

    arguments: tuple[Any, ...]

    def __new__(cls, *arguments: Any, **keywords: Any) -> Foreign:
        instance = super().__new__(cls)
        instance.arguments = arguments
        return instance

    def _ignore(self, *arguments: Any, **keywords: Any) -> None:
        pass

    __init__ = __setstate__ = __setitem__ = append = extend = add = _ignore

    def __call__(self, *arguments: Any) -> Foreign:
        return self


@functools.cache
def _stand_in(base: type, module: str, name: str) -> Any:
    return type(name.rpartition(".")[2], (base,), {"source": (module, name)})


_SCALERS = "deepspeed.runtime.fp16.loss_scaler"
DynamicLossScaler = _stand_in(Plain, _SCALERS, "DynamicLossScaler")
LossScaler = _stand_in(Plain, _SCALERS, "LossScaler")
_FragmentAddress = _stand_in(Plain, "deepspeed.utils.tensor_fragment", "fragment_address")
_DEEPSPEED = {".".join(known.source): known for known in (DynamicLossScaler, LossScaler, _FragmentAddress)}
_DEEPSPEED["deepspeed.runtime.zero.config.ZeroStageEnum"] = lambda stage: stage


def _numpy_scalar(dtype: Any, content: Any = None) -> Any:
    """A schedule computed with NumPy leaves its scalars in the groups."""
    code = dtype.arguments[0] if isinstance(dtype, Foreign) and dtype.arguments else None
    if code not in ("f4", "f8", "i4", "i8", "b1") or not isinstance(content, bytes):
        return Foreign()
    return numpy.frombuffer(content, dtype=code)[0].item()


_ALLOWED = _DEEPSPEED | {
    "collections.OrderedDict": collections.OrderedDict,
    "collections.Counter": collections.Counter,
    "_codecs.encode": lambda text, _: codecs.encode(text, "latin1"),
    "numpy.core.multiarray.scalar": _numpy_scalar,
    "numpy._core.multiarray.scalar": _numpy_scalar,
    "torch.Size": torch.Size,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, _type, arguments, _attributes: rebuild(*arguments),
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
    "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
    "torch._utils._rebuild_tensor_v3": torch._utils._rebuild_tensor_v3,
    **{f"torch.{name}": value for name, value in vars(torch).items() if isinstance(value, torch.dtype)},
}
_allow_list_lock = threading.Lock()  # torch keeps its allow-list in a global


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = _ALLOWED.get(f"{module}.{name}") or _stand_in(Foreign, module, name)
        # A pickle can set attributes on whatever it names, so it gets a wrapper of its own and not the real thing.
        is_ours = isinstance(found, type) and issubclass(found, Plain | Foreign)
        return functools.partial(found) if callable(found) and not is_ours else found


class _NamingPickler(pickle._Pickler):
    """The Python pickler, because the C one insists on importing every class that it names."""

    def save_global(self, value: Any, name: str | None = None) -> None:
        if isinstance(value, type) and issubclass(value, Plain):
            self.write(pickle.GLOBAL + "{}\n{}\n".format(*value.source).encode())  # type: ignore[attr-defined]
        else:
            super().save_global(value, name)  # type: ignore[misc]


def load(path: Path) -> Any:
    """The file's content, with its tensors mapped and not read."""
    integrity.verify(path, only="data.pkl")  # one flipped bit there can make the unpickler fill all memory
    try:
        try:
            allowed: list[Any] = [(value, name) for name, value in _DEEPSPEED.items()]
            with _allow_list_lock, torch.serialization.safe_globals(allowed):
                return torch.load(path, map_location="cpu", mmap=True, weights_only=True)
        except pickle.UnpicklingError:
            # weights_only rejects a whole file for one object in the client's state. Here that object becomes inert.
            inert = types.SimpleNamespace(__name__="inert", Unpickler=_InertUnpickler)
            return torch.load(path, map_location="cpu", mmap=True, weights_only=False, pickle_module=inert)
    except MemoryError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise CheckpointError(f"{path}: the file is truncated or damaged ({cause})") from None


def save(content: Any, path: Path) -> None:
    """Like `torch.save`, but each `Plain` is written as the DeepSpeed class that it stands for."""
    naming = types.SimpleNamespace(__name__="naming", Pickler=_NamingPickler)
    whole = io.BytesIO()  # torch hides the cause of a write that fails
    torch.save(content, whole, pickle_module=naming)
    path.write_bytes(whole.getbuffer())


def holds_foreign(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(holds_foreign, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Foreign) or (isinstance(value, type) and issubclass(value, Foreign))
