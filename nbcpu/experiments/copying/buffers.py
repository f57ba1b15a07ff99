"""The memory of arrays and tensors. It is written after the pickle and read straight into place,
so its size is known before a byte is written, and neither process holds it twice."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

Reduced = tuple[Any, ...]

# A view of a far larger array is copied alone. It then no longer shares memory with that array's other views.
_SMALL_BASE_BYTES = 64 << 20
_BASE_TO_VIEW = 4

# Fills a buffer from an offset among the buffers. Set by the reader of a copy while it loads.
reader: ContextVar[Callable[[int, memoryview], None]] = ContextVar("reader")


class Later:
    """Pickled as the result of a call that the loading process makes, once however often it is referred to."""

    def __init__(self, *reduced: Any) -> None:
        self.reduced = reduced

    def __reduce__(self) -> Reduced:
        return self.reduced


class Buffers:
    def __init__(self) -> None:
        self.size = 0
        self.gpu_bytes: dict[int, int] = {}
        self._owners: list[Any] = []
        self._known: dict[int, Later] = {}

    def contents(self) -> Iterator[memoryview]:
        for owner in self._owners:
            on_cpu = owner.cpu() if hasattr(owner, "data_ptr") else owner
            yield _storage_bytes(on_cpu) if hasattr(owner, "data_ptr") else _array_bytes(owner)

    def reduce_array(self, array: Any) -> Reduced | None:
        """Views keep their strides and go on sharing memory; a mapped file is mapped again, never to be written."""
        numpy = sys.modules["numpy"]
        if array.dtype.hasobject or not array.nbytes or not array.ndim or array.dtype.kind == "T":
            return None
        base = array
        while isinstance(base.base, numpy.ndarray):
            base = base.base
        mapped = isinstance(base, numpy.memmap) and base.filename and base.mode != "c"
        if not base.flags.forc or base.dtype.hasobject or not (mapped or self._worth_copying(base, array)):
            base, mapped = array, False
        if not base.flags.forc:
            return None
        if id(base) not in self._known:
            self._known[id(base)] = (
                Later(_mapped_bytes, (str(base.filename), base.offset, base.nbytes, base.mode == "r"))
                if mapped
                else Later(_new_bytes, (self._add(base, base.nbytes), base.nbytes))
            )
        offset = array.__array_interface__["data"][0] - base.__array_interface__["data"][0]
        layout = (array.shape, array.dtype, offset, array.strides, array.flags.writeable)
        return _array, (self._known[id(base)], *layout)

    def storage(self, untyped: Any) -> Later:
        """Tensors that share a storage in the kernel share it in the copy."""
        if untyped._cdata not in self._known:
            size, device = untyped.nbytes(), untyped.device
            if device.type == "cuda":
                self.gpu_bytes[device.index] = self.gpu_bytes.get(device.index, 0) + size
            shared = device.type == "cpu" and untyped.is_shared()
            self._known[untyped._cdata] = Later(_storage, (self._add(untyped, size), size, str(device), shared))
        return self._known[untyped._cdata]

    def _worth_copying(self, base: Any, view: Any) -> bool:
        return id(base) in self._known or base.nbytes <= max(_SMALL_BASE_BYTES, _BASE_TO_VIEW * view.nbytes)

    def _add(self, owner: Any, size: int) -> int:
        self._owners.append(owner)
        self.size += size
        return self.size - size


def _array_bytes(array: Any) -> memoryview:
    return _memory(array.__array_interface__["data"][0], array.nbytes)


def _storage_bytes(storage: Any) -> memoryview:
    return _memory(storage.data_ptr(), storage.nbytes())


def _memory(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address) if size else bytearray()).cast("B")


def _new_bytes(offset: int, size: int) -> Any:
    data = __import__("numpy").empty(size, "u1")
    reader.get()(offset, _array_bytes(data))
    return data


def _mapped_bytes(path: str, offset: int, size: int, read_only: bool) -> Any:
    return __import__("numpy").memmap(path, "u1", "r" if read_only else "c", offset, (size,))


def _array(data: Any, shape: Any, dtype: Any, offset: int, strides: Any, writeable: bool) -> Any:
    numpy = sys.modules["numpy"]
    array = numpy.ndarray.__new__(type(data), shape, dtype, data, offset, strides)
    if not writeable:
        array.flags.writeable = False
    return array


def _storage(offset: int, size: int, device: str, shared: bool) -> Any:
    torch = __import__("torch")
    storage = torch.UntypedStorage(size)
    reader.get()(offset, _storage_bytes(storage))
    if device != "cpu":
        return torch.UntypedStorage(size, device=device).copy_(storage)
    return storage.share_memory_() if shared else storage
