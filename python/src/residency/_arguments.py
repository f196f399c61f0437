"""Sizes and devices, as users write them."""

import operator
import re
from fractions import Fraction

from ._errors import InvalidError

_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base ** (power + 1) for power, prefix in enumerate("kmgt") for suffix, base in (("b", 1000), ("ib", 1024))
}


def parse_size(size: int | str | None, name: str) -> int:
    """Returns a budget in bytes, or zero for None."""
    if size is None:
        return 0
    count = 0
    if isinstance(size, str):
        match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([a-z]*)\s*", size.lower())
        if match and match[2] in _UNITS:
            count = int(Fraction(match[1]) * _UNITS[match[2]])
    elif hasattr(size, "__index__") and not isinstance(size, bool):
        count = operator.index(size)
    if not 0 < count < 2**63:
        raise InvalidError(f'{name} is {size!r}: give a positive whole number of bytes, or text such as "6GiB"')
    return count


def parse_device(device: object) -> tuple[str, int | None]:
    """Returns the kind of a device, and its index if it has one."""
    match = re.fullmatch(r"cpu|sim|cuda(?::(\d{1,4}))?", str(device))
    if not match:
        raise InvalidError(f'device is {device!r}: give "cuda", "cuda:N", "cpu" or "sim"')
    return match[0].partition(":")[0], None if match[1] is None else int(match[1])
