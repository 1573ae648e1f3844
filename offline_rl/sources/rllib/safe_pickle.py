"""Reads a pickled NumPy array without letting the pickle call anything, NumPy included."""

import io
import pickle
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from offline_rl.episodes.spaces import Array


class NotPlainArray(ValueError):
    """The data holds something other than an array of numbers."""


def plain_dtype(code: Any) -> np.dtype[Any]:
    text = code.decode() if isinstance(code, bytes) else code
    if not isinstance(text, str) or not re.fullmatch(r"[<>|=]?(b1|[iu][1248]|f[248])", text):
        raise NotPlainArray(f"an array of type {text!r}")
    return np.dtype(text)


def plain_array(data: Any, dtype: np.dtype[Any], shape: Any, order: Any = "C") -> Array:
    if not isinstance(data, bytes | bytearray):
        raise NotPlainArray(f"an array made of a {type(data).__name__}")
    return np.frombuffer(data, dtype).reshape(shape, order=order).astype(dtype.newbyteorder("="))


class _DtypeStub:
    def __init__(self, code: Any, *flags: Any) -> None:
        self.dtype = plain_dtype(code)

    def __setstate__(self, state: Any) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _ArrayStub:
    array: Array

    def __setstate__(self, state: Any) -> None:
        shape, dtype_stub, is_fortran, data = state[-4:]
        self.array = plain_array(data, dtype_stub.dtype, shape, "F" if is_fortran else "C")


_SAFE_CALLABLES: dict[str, Callable[..., Any]] = {
    "numpy:dtype": _DtypeStub,
    "numpy:ndarray": lambda *arguments: None,
    "numpy.core.multiarray:_reconstruct": lambda *arguments: _ArrayStub(),
    "numpy.core.multiarray:scalar": lambda dtype_stub, data: plain_array(data, dtype_stub.dtype, ()),
    "numpy.core.numeric:_frombuffer": lambda data, dtype_stub, shape, order: plain_array(
        data, dtype_stub.dtype, shape, order
    ),
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (replacement := _SAFE_CALLABLES.get(f"{module.replace('._core', '.core')}:{name}")) is None:
            raise NotPlainArray(f"a reference to {module}.{name}")
        # A new function each time, since a pickle can set the attributes of whatever it is given.
        return lambda *arguments: replacement(*arguments)


def load_array(data: bytes) -> Array:
    try:
        loaded = _Unpickler(io.BytesIO(data)).load()
    except NotPlainArray:
        raise
    except Exception as error:
        raise NotPlainArray(f"a damaged pickle ({error!r})") from None
    array = getattr(loaded, "array", None) if isinstance(loaded, _ArrayStub) else loaded
    if not isinstance(array, np.ndarray):
        raise NotPlainArray(f"a {type(loaded).__name__}")
    return array
