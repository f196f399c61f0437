"""Leases, and their way to other libraries through DLPack."""

import contextlib
import ctypes
import weakref
from types import SimpleNamespace, TracebackType
from typing import TYPE_CHECKING, Any

import numpy as np

from ._errors import ClosedError, ForkedError
from ._library import WRITE, library

if TYPE_CHECKING:
    from ._tracker import Access, Memory

DL_CPU, DL_CUDA = 1, 2
_LEGACY_STREAM, _NO_STREAM = 1, -1
# Where a capsule has its DLDevice: after the data pointer, and in a DLManagedTensorVersioned after 32 more bytes.
_DEVICE_OFFSET = {b"dltensor": 8, b"dltensor_versioned": 40}
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Claim:
    """An rsd_lease. It ends when nothing refers to it: neither a `Lease`, nor a tensor that was made from one."""

    def __init__(self, handle: int, memory: "Memory", accesses: "tuple[Access, ...]") -> None:
        self.handle, self.memory, self.accesses = handle, memory, accesses
        self.outcome = SimpleNamespace(released=False, failed=False)
        weakref.finalize(self, _end, handle, self.outcome).atexit = False


def _end(handle: int, outcome: SimpleNamespace) -> None:
    with contextlib.suppress(ForkedError):  # the lease is the parent's
        (library().rsd_abort if outcome.failed else library().rsd_release)(handle)


class Lease:
    """The right to use some rows in one memory. Pass it to the `from_dlpack` of NumPy, CuPy or PyTorch.

    It lasts until it has been released, and every tensor made from it is gone.
    """

    def __init__(self, claim: Claim, access: "Access", address: int) -> None:
        self._claim: Claim | None = claim
        self._access, self._address, self._device = access, address, claim.memory._dl_device

    def release(self) -> None:
        """Ends the lease, after the work that its streams have when its last tensor is gone."""
        if self._claim is not None:
            self._claim.outcome.released = True
            self._claim = None

    def __enter__(self) -> "Lease":
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if kind is not None and self._claim is not None and self._access._flags == WRITE:
            self._claim.outcome.failed = True  # what it did not fill holds other buffers' bytes
        self.release()

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if self._claim is None:
            raise ClosedError("the lease has been released")
        if copy or dl_device not in (None, self._device):
            raise BufferError("a lease is never copied: make a tensor of it on its own device, and copy that")
        if self._device[0] == DL_CUDA and stream != _NO_STREAM:
            library().rsd_add_stream(self._claim.handle, stream or _LEGACY_STREAM)

        # NumPy makes the capsule, whose deleter is then safe on any thread and at exit. It never reads the bytes.
        versioned = max_version is not None and max_version[0] >= 1
        read_only = versioned and not self._access._flags & WRITE  # the older form cannot say so
        shape, dtype = self._access._shape, self._access._buffer.dtype
        interface = {"version": 3, "data": (self._address, read_only), "shape": shape, "typestr": dtype.str}
        array = np.asarray(SimpleNamespace(__array_interface__=interface, claim=self._claim)) if self._address else None
        capsule = (np.empty(shape, dtype) if array is None else array).__dlpack__(max_version=max_version)
        name = b"dltensor_versioned" if versioned else b"dltensor"
        (ctypes.c_int32 * 2).from_address(_capsule_pointer(capsule, name) + _DEVICE_OFFSET[name])[:] = list(self._device)
        return capsule


class Leases(tuple[Lease, ...]):
    """The leases of one set. They end together."""

    def release(self) -> None:
        for lease in self:
            lease.release()

    def __enter__(self) -> "Leases":
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None) -> None:
        for lease in self:
            lease.__exit__(kind, error, trace)
