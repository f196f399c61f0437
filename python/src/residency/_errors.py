"""The exceptions, and the codes of residency.h that they stand for."""


class Error(Exception):
    """The base of this package's exceptions."""


class InvalidError(Error, ValueError):
    """A bad argument, such as a range outside its buffer or a write to a read-only one."""


class ClosedError(Error, ValueError):
    """The use of something that has ended."""


class OutOfMemoryError(Error, MemoryError):
    """A request that does not fit a budget."""


class BusyError(Error):
    """A call that would wait for a lease which a tensor keeps alive."""


class LostError(Error):
    """A read of bytes whose write failed. Writing them again mends them."""


class FileError(Error, OSError):
    """A file that is missing, too short or failing, or a checkpoint that is not valid."""


class DeviceError(Error):
    """A driver that is missing or has failed."""


class ForkedError(Error):
    """A call in a fork of the process that loaded the library."""


class UnsupportedError(Error, NotImplementedError):
    """Something that cannot work with an offloaded model."""


BY_CODE: dict[int, type[Error]] = {
    1: InvalidError,
    2: ClosedError,
    3: InvalidError,
    4: InvalidError,
    5: OutOfMemoryError,
    6: BusyError,
    7: InvalidError,
    8: LostError,
    9: FileError,
    10: DeviceError,
    12: ForkedError,
}
