"""Trackers, their memories and their buffers."""

import contextlib
import ctypes
import gc
import math
import operator
import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from . import _library as c
from ._arguments import parse_device, parse_size
from ._errors import BusyError, InvalidError, LostError, OutOfMemoryError
from ._lease import DL_CPU, DL_CUDA, Claim, Lease, Leases
from ._library import create, interruptible, library

# What the library may still copy from or to, by tracker and buffer. The extra reference keeps it through the
# interpreter's shutdown, when the copies of a tracker that was never closed can be under way.
_registered: dict[int, dict[int, object]] = {}
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_registered))


class Tracker:
    """Keeps buffers coherent across the host and devices. Close it, or use it in a `with`."""

    def __init__(self, host_budget: int | str | None = None, spill_dir: str | os.PathLike[str] | None = None) -> None:
        folder = None if spill_dir is None else os.fsencode(spill_dir)
        self._handle = create(library().rsd_open, parse_size(host_budget, "host_budget"), folder)
        self._arrays = _registered[self._handle] = {}
        self._claims: weakref.WeakValueDictionary[int, Claim] = weakref.WeakValueDictionary()
        self.host = Memory(self, create(library().rsd_host, self._handle), (DL_CPU, 0))

    def attach(self, device: str = "cuda", budget: int | str | None = None) -> "Memory":
        """Adds "cuda", "cuda:N" or "sim", which is a simulated device whose memory is the CPU's."""
        (kind, index), size = parse_device(device), parse_size(budget, "budget")
        if kind == "cpu":
            raise InvalidError('"cpu" cannot be attached: it is Tracker.host')
        if kind == "sim":
            return Memory(self, create(library().rsd_attach_sim, self._handle, size), (DL_CPU, 0))
        return Memory(self, create(library().rsd_attach_cuda, self._handle, index or 0, None, None, size), (DL_CUDA, index or 0))

    def register(self, array: NDArray[Any], label: str = "") -> "Buffer":
        """Follows an array. Until the buffer has ended, use the array only through a lease on the host."""
        if not isinstance(array, np.ndarray) or not array.flags.c_contiguous:
            raise InvalidError("only a C-contiguous NumPy array can be registered")
        shape, dtype, size = _layout(array.shape, array.dtype)
        flags = 0 if array.flags.writeable else c.CONST
        handle = create(library().rsd_register, self._handle, array.ctypes.data, size, flags, label.encode())
        self._arrays[handle] = array
        return Buffer(self, handle, shape, dtype)

    def register_file(
        self, path: str | os.PathLike[str], shape: int | Sequence[int], dtype: DTypeLike, offset: int = 0, writable: bool = False
    ) -> "Buffer":
        """Follows the elements that start at a byte offset in a file. They are read only when a lease needs them."""
        shape, dtype, size = _layout(shape, dtype)
        if not 0 <= offset < 2**63:
            raise InvalidError(f"offset is {offset}")
        name, flags = os.fsencode(path), 0 if writable else c.CONST
        return Buffer(self, create(library().rsd_register_file, self._handle, name, offset, size, flags, name), shape, dtype)

    def allocate(self, shape: int | Sequence[int], dtype: DTypeLike, label: str = "") -> "Buffer":
        """Makes zeros, which take memory only where they are used."""
        shape, dtype, size = _layout(shape, dtype)
        return Buffer(self, create(library().rsd_allocate, self._handle, size, label.encode()), shape, dtype)

    def close(self) -> None:
        """Waits for leases, writes every buffer back and frees the devices. A second call does nothing."""
        if self._handle in _registered:
            self._refuse_if_kept(lambda *_: True)
            interruptible(self._close)

    def _close(self, cancel: int) -> None:
        _end(library().rsd_close, self._handle, cancel, _registered)
        self._arrays.clear()

    def __enter__(self) -> "Tracker":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # An exception's frames keep their tensors, and it says more than the BusyError would.
        with contextlib.suppress(*([BusyError] if kind else [])):
            self.close()

    def _refuse_if_kept(self, in_the_way: Callable[["Memory", "Access"], bool]) -> None:
        """Raises rather than wait for a lease that only a tensor keeps. The caller most likely has that tensor."""

        def kept() -> bool:
            claims = (reference() for reference in self._claims.valuerefs())
            return any(k and k.outcome.released and any(in_the_way(k.memory, a) for a in k.accesses) for k in claims)

        if kept():
            gc.collect()
            if kept():
                raise BusyError("a tensor or an array still keeps a lease that was released: delete it, or use a copy of it")


def _end(function: Callable[[int, int], None], handle: int, cancel: int, arrays: dict[int, Any]) -> None:
    """Ends a tracker or a buffer, and lets go of its arrays."""
    try:
        function(handle, cancel)
    except LostError:  # it has ended all the same
        arrays.pop(handle, None)
        raise
    arrays.pop(handle, None)


def _layout(shape: int | Sequence[int], dtype: DTypeLike) -> tuple[tuple[int, ...], np.dtype[Any], int]:
    try:
        counts = tuple(map(operator.index, shape)) if isinstance(shape, Sequence) else (operator.index(shape),)
        dtype = np.dtype(dtype)
    except TypeError as error:
        raise InvalidError(f"give a shape of whole numbers and a dtype of NumPy, not {shape!r} and {dtype!r}") from error
    if dtype.kind not in "biufc" or not dtype.isnative:
        raise InvalidError(f"dtype {dtype} is not a number in this machine's byte order")
    size = math.prod(counts) * dtype.itemsize
    if not counts or min(counts) < 0 or size >= 2**63:
        raise InvalidError(f"shape {counts} has no dimension, a negative one, or too many elements")
    return counts, dtype, size


@dataclass(frozen=True)
class Access:
    """Some rows of a buffer, and what will be done with them."""

    _buffer: "Buffer"
    _lo: int
    _shape: tuple[int, ...]
    _flags: int

    def _for_c(self, more_flags: int = 0) -> c.Access:
        row = math.prod(self._shape[1:]) * self._buffer.dtype.itemsize
        return c.Access(self._buffer._handle, self._lo * row, self._shape[0] * row, self._flags | more_flags)


class Buffer:
    """An array that a tracker follows. Its accesses name rows lo up to hi of the first dimension, by default all."""

    def __init__(self, tracker: Tracker, handle: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self._tracker, self._handle, self.shape, self.dtype = tracker, handle, shape, dtype

    def read(self, lo: int = 0, hi: int | None = None) -> Access:
        return self._access(lo, hi, c.READ)

    def read_write(self, lo: int = 0, hi: int | None = None) -> Access:
        return self._access(lo, hi, c.READ | c.WRITE)

    def write(self, lo: int = 0, hi: int | None = None) -> Access:
        """Fetches nothing, so fill all the rows. If an exception ends the lease, they are lost until they are written again."""
        return self._access(lo, hi, c.WRITE)

    def _access(self, lo: int, hi: int | None, flags: int) -> Access:
        lo, hi = operator.index(lo), self.shape[0] if hi is None else operator.index(hi)
        if not 0 <= lo <= hi <= self.shape[0]:
            raise InvalidError(f"rows {lo} up to {hi} of a buffer that has {self.shape[0]}")
        return Access(self, lo, (hi - lo, *self.shape[1:]), flags)

    def flush(self) -> None:
        """Brings the latest contents to the array or the file."""
        self._tracker._refuse_if_kept(lambda _, access: access._buffer is self and bool(access._flags & c.WRITE))
        interruptible(lambda cancel: library().rsd_flush(self._handle, cancel))

    def unregister(self) -> None:
        """Waits for the buffer's leases, flushes it and ends it."""
        self._tracker._refuse_if_kept(lambda _, access: access._buffer is self)
        interruptible(lambda cancel: _end(library().rsd_unregister, self._handle, cancel, self._tracker._arrays))


class Stats(dict[str, int]):
    """Figures by name, as keys and as attributes."""

    def __getattr__(self, name: str) -> int:
        if name not in self:
            raise AttributeError(f"no figure is called {name!r}")
        return self[name]


class Memory:
    """The host, or one device."""

    def __init__(self, tracker: Tracker, handle: int, dl_device: tuple[int, int]) -> None:
        self._tracker, self._handle, self._dl_device = tracker, handle, dl_device

    def acquire(self, access: Access) -> Lease:
        """Brings the rows here. It waits for leases that conflict and for room, so do not call it while you hold a lease."""
        return self.acquire_all(access)[0]

    def acquire_all(self, *accesses: Access) -> Leases:
        """Is like `acquire` for all that one kernel needs."""
        try:
            return self._acquire(accesses, c.TRY, 0)  # most need no thread to wait on
        except BusyError:
            self._tracker._refuse_if_kept(lambda _, kept: any(_conflict(kept, a) for a in accesses))
        except OutOfMemoryError:
            if sum(a._for_c().size for a in accesses) <= self.stats()["budget"]:
                self._tracker._refuse_if_kept(lambda memory, _: memory is self)
        return interruptible(lambda cancel: self._acquire(accesses, 0, cancel))

    def _acquire(self, accesses: tuple[Access, ...], flags: int, cancel: int) -> Leases:
        if wrong := [type(a).__name__ for a in accesses if not isinstance(a, Access)]:
            raise InvalidError(f"a lease is of an access, such as buffer.read(), and not a {wrong[0]}")
        count = len(accesses)
        asked, addresses = (c.Access * count)(*(a._for_c(flags) for a in accesses)), (ctypes.c_uint64 * count)()
        claim = Claim(create(library().rsd_acquire, self._handle, asked, count, None, cancel, addresses), self, accesses)
        self._tracker._claims[claim.handle] = claim
        return Leases(Lease(claim, access, address) for access, address in zip(accesses, addresses, strict=True))

    def prefetch(self, access: Access) -> None:
        """Starts bringing the rows here, unless that would have to wait for a lease or for room."""
        with contextlib.suppress(BusyError, OutOfMemoryError):
            library().rsd_prefetch(self._handle, access._for_c())

    def set_budget(self, budget: int | str) -> None:
        """Changes the budget. Lowering it evicts, and waits for leases."""
        size = parse_size(budget, "budget")
        if size < self.stats()["used"]:
            self._tracker._refuse_if_kept(lambda memory, _: memory is self)
        interruptible(lambda cancel: library().rsd_set_budget(self._handle, size, cancel))

    def stats(self) -> Stats:
        """Returns the fields of `rsd_stats`, such as "budget", "peak" and "uploaded"."""
        values = (ctypes.c_int64 * len(c.STATS))()
        library().rsd_get_stats(self._handle, values)
        return Stats(zip(c.STATS, values, strict=True))


def _conflict(a: Access, b: Access) -> bool:
    overlap = a._buffer is b._buffer and a._lo < b._lo + b._shape[0] and b._lo < a._lo + a._shape[0]
    return overlap and bool((a._flags | b._flags) & c.WRITE)
