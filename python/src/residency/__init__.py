"""Arrays that are larger than the GPU or the host, under hard budgets. For models, see `residency.torch`."""

from ._errors import (
    BusyError,
    ClosedError,
    DeviceError,
    Error,
    FileError,
    ForkedError,
    InvalidError,
    LostError,
    OutOfMemoryError,
    UnsupportedError,
)
from ._lease import Lease, Leases
from ._tracker import Access, Buffer, Memory, Stats, Tracker

__all__ = [
    "Access",
    "Buffer",
    "BusyError",
    "ClosedError",
    "DeviceError",
    "Error",
    "FileError",
    "ForkedError",
    "InvalidError",
    "Lease",
    "Leases",
    "LostError",
    "Memory",
    "OutOfMemoryError",
    "Stats",
    "Tracker",
    "UnsupportedError",
]
