"""residency.h for ctypes."""

import ctypes
import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ctypes import POINTER, c_char_p, c_int, c_int64, c_uint64, c_void_p
from pathlib import Path
from typing import Any, TypeVar

from ._errors import BY_CODE, Error

T = TypeVar("T")

CONST = 1
READ, WRITE, TRY = 1, 2, 4
COMPRESS, CHOSEN = 1, 2


class Access(ctypes.Structure):
    _fields_ = (("buffer", c_uint64), ("offset", c_int64), ("size", c_int64), ("flags", c_int))


class Weight(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("path", c_char_p),
        ("offset", c_int64),
        ("size", c_int64),
        ("piece", c_int64),
        ("label", c_char_p),
        ("flags", c_int),
        ("copied", c_int),
    )


class Use(ctypes.Structure):
    _fields_ = (("weight", c_int64), ("offset", c_int64), ("size", c_int64), ("address", c_uint64))


STATS = (
    *("budget", "used", "peak", "uploaded", "downloaded"),
    *("hits", "misses", "evictions", "prefetches_used", "prefetches_wasted"),
)

_HANDLE, _OUT = c_uint64, POINTER(c_uint64)
_ARGUMENTS: dict[str, list[Any]] = {
    "rsd_cancel_new": [_OUT],
    "rsd_cancel_fire": [_HANDLE],
    "rsd_open": [c_int64, c_char_p, _OUT],
    "rsd_close": [_HANDLE, _HANDLE],
    "rsd_host": [_HANDLE, _OUT],
    "rsd_attach_sim": [_HANDLE, c_int64, _OUT],
    "rsd_attach_cuda": [_HANDLE, c_int, c_void_p, c_void_p, c_int64, _OUT],
    "rsd_set_budget": [_HANDLE, c_int64, _HANDLE],
    "rsd_get_stats": [_HANDLE, POINTER(c_int64)],
    "rsd_register": [_HANDLE, c_void_p, c_int64, c_int, c_char_p, _OUT],
    "rsd_register_file": [_HANDLE, c_char_p, c_int64, c_int64, c_int, c_char_p, _OUT],
    "rsd_allocate": [_HANDLE, c_int64, c_char_p, _OUT],
    "rsd_flush": [_HANDLE, _HANDLE],
    "rsd_unregister": [_HANDLE, _HANDLE],
    "rsd_acquire": [_HANDLE, POINTER(Access), c_int, c_void_p, _HANDLE, _OUT, _OUT],
    "rsd_add_stream": [_HANDLE, c_void_p],
    "rsd_release": [_HANDLE],
    "rsd_abort": [_HANDLE],
    "rsd_prefetch": [_HANDLE, POINTER(Access)],
    "rsd_sequence_open": [_HANDLE, POINTER(Weight), c_int, c_int, _HANDLE, _OUT],
    "rsd_step_begin": [_HANDLE, POINTER(Use), c_int, c_void_p],
    "rsd_step_end": [_HANDLE],
    "rsd_step_expect": [_HANDLE, POINTER(Use), c_int],
}


@functools.cache
def library() -> ctypes.CDLL:
    """Loads the library at its first use, so that a process which only imports the package can fork workers that use it."""
    loaded = ctypes.CDLL(str(Path(__file__).with_name("libresidency.so")))
    loaded.rsd_error.restype = c_char_p

    def check(code: Any, _function: Any, _arguments: Any) -> Any:
        if code:
            raise BY_CODE.get(code, Error)(loaded.rsd_error().decode(errors="replace"))

    for name, arguments in _ARGUMENTS.items():
        function = getattr(loaded, name)
        function.argtypes, function.errcheck = arguments, check
    return loaded


def create(function: Callable[..., None], *arguments: object) -> int:
    """Calls a function whose last argument is the place for a new handle, and returns that."""
    handle = c_uint64()
    function(*arguments, handle)
    return handle.value


def interruptible(call: Callable[[int], T]) -> T:
    """Gives call an rsd_cancel, which Ctrl-C fires. It runs on a thread, as Python sees no signal during a foreign call."""
    main = threading.main_thread()
    if threading.current_thread() is not main or not main.is_alive():  # only it sees Ctrl-C, and no thread starts after it
        return call(0)
    with ThreadPoolExecutor(1) as thread:
        cancel = create(library().rsd_cancel_new)
        try:
            return thread.submit(call, cancel).result()
        finally:
            library().rsd_cancel_fire(cancel)
