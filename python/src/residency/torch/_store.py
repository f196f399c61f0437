"""Leases weights to one operation at a time.

A tensor over leased memory exists only inside a step, and is given only to an operation of PyTorch. That is why no tensor
can show memory that was evicted.
"""

import atexit
import contextlib
import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from .. import _library as c
from .._errors import ClosedError, ForkedError, OutOfMemoryError, UnsupportedError
from .._tracker import Memory, Tracker, _registered
from ._source import Source

T = TypeVar("T")
Layout = tuple[Sequence[int], Sequence[int], int]  # the arguments of as_strided

AHEAD = 4  # weights that are copied before their use; more take room from those that could stay (measure.py --ahead)

_stores: "weakref.WeakSet[Store]" = weakref.WeakSet()


def _unlock_in_child() -> None:
    """A lock that another thread had at a fork would keep the child from reaching its error."""
    for store in _stores:
        store.lock = threading.Lock()


os.register_at_fork(after_in_child=_unlock_in_child)


@atexit.register
def _close_all() -> None:
    """Unlike a store's finalizer, this waits for the step of a daemon thread, which would crash if its memory went."""
    for store in list(_stores):
        store.close()


class Stored:
    """One weight of a store. It is one rsd_weight, or one for each of its extents."""

    def __init__(self, store: "Store", name: str, like: torch.Tensor, source: Source, piece: int) -> None:
        self.store, self.name, self.source = store, name, source
        self.like = like  # on the meta device
        self.piece = piece  # elements that are fetched together: one expert, or all
        self.next_stack: Stored | None = None  # of the same module, from which the same experts are likely to be chosen
        self.chosen: list[int] = []  # the experts of the last choice; no lock guards it, since a race only spoils a guess
        self.first = 0  # the index of its first rsd_weight
        self.version = 0 if source.memory is None else source.memory._version
        self.on_host: Callable[[], torch.Tensor | None] = lambda: None  # what state_dict gave last, while that lives

    def describe(self, compress: bool) -> list[c.Weight]:
        source, label = self.source, self.name.encode()
        flags = c.COMPRESS if compress and source.dtype == torch.bfloat16 else 0
        if len(source.extents) > 1:
            return [c.Weight(None, os.fsencode(e.path), e.offset, e.size, 0, label, flags | c.CHOSEN) for e in source.extents]
        size = self.like.numel() * source.dtype.itemsize
        piece = self.piece * source.dtype.itemsize % size  # zero for all
        if source.memory is not None:
            return [c.Weight(source.memory.data_ptr(), None, 0, size, piece, label, flags)]
        return [c.Weight(None, os.fsencode(source.extents[0].path), source.extents[0].offset, size, piece, label, flags)]

    def span(self, view: torch.Tensor) -> tuple[int, int]:
        """Returns the elements of the pieces that a view lies in."""
        if self.piece == self.like.numel() or view.numel() == 0:
            return 0, self.piece
        lo = int(view.storage_offset())
        last = lo + sum((count - 1) * stride for count, stride in zip(view.shape, view.stride(), strict=True))
        return lo - lo % self.piece, last - last % self.piece + self.piece

    def uses(self, lo: int, hi: int) -> list[c.Use]:
        """Returns the uses that make up a span, in order. Several extents are all of one size."""
        size, extents = self.source.dtype.itemsize, self.source.extents
        if len(extents) <= 1:
            return [c.Use(self.first, lo * size, (hi - lo) * size)]
        each = extents[0].size
        return [c.Use(self.first + i, 0, each) for i in range(lo * size // each, hi * size // each)]

    def piece_uses(self, index: int) -> list[c.Use]:
        return self.uses(index * self.piece, (index + 1) * self.piece)

    def check_unchanged(self) -> None:
        if self.source.memory is not None and self.source.memory._version != self.version:
            raise UnsupportedError(f"{self.name} was changed in place while it was offloaded, as through state_dict()")


class Store:
    """The streamed weights of one `offload`, in one memory. It ends at `close`, or when no weight is left."""

    def __init__(self, tracker: Tracker, memory: Memory, device: torch.device) -> None:
        self.memory, self.device, self.tracker = memory, device, tracker
        self.lock = threading.Lock()  # held for a step, since a sequence has one at a time
        self.sequence = 0  # until `load`, and after `close`
        self.begin, self.end = c.library().rsd_step_begin, c.library().rsd_step_end
        self.stream: Callable[[], int] = _cuda_stream(device.index) if device.type == "cuda" else int
        self.cleanup = contextlib.ExitStack()  # what has to outlast the tracker
        self._close = functools.partial(_close, tracker, self.cleanup)
        weakref.finalize(self, self._close).atexit = False
        _stores.add(self)

    def load(self, weights: list[Stored], compress: bool) -> None:
        described: list[c.Weight] = []
        for weight in weights:
            weight.first = len(described)
            described += weight.describe(compress)
            self.tracker._arrays[weight.first] = weight.source.memory
        array, open_sequence = (c.Weight * len(described))(*described), c.library().rsd_sequence_open
        self.sequence = c.interruptible(
            lambda cancel: c.create(open_sequence, self.memory._handle, array, len(array), AHEAD, cancel)
        )
        for weight in weights:
            if array[weight.first].copied:
                weight.source.memory = self.tracker._arrays[weight.first] = None

    def close(self) -> None:
        with self.lock:
            self.sequence = 0
            self._close()

    def step(self, name: str, uses: "ctypes.Array[c.Use]", operation: Callable[..., T], *arguments: Any) -> T:
        """Sets the addresses of uses, which stay good while the operation runs and for the work that it queues."""
        with self.lock:
            sequence = self.sequence
            if not sequence:
                raise ClosedError(f"{name} belongs to an offload that has been closed")
            try:
                self.begin(sequence, uses, len(uses), self.stream())
                return operation(*arguments)
            except OutOfMemoryError as error:
                raise OutOfMemoryError(f"one operation needs {name} at once: {error}") from None
            finally:
                self.end(sequence)

    def expect(self, uses: list[c.Use]) -> None:
        if self.sequence:
            c.library().rsd_step_expect(self.sequence, (c.Use * len(uses))(*uses), len(uses))

    def elements_at(self, use: c.Use, dtype: torch.dtype) -> torch.Tensor:
        """Returns a tensor over a use of the step under way."""
        return _elements_at(self.device, use.address, use.size, dtype)

    def view_at(self, use: c.Use, dtype: torch.dtype, layout: Layout, requires_grad: bool = False) -> torch.Tensor:
        """Returns a view of `elements_at`. Later steps may get the same object, so it must not be changed or given to users."""
        return _view_at(self.device, use.address, use.size, dtype, layout, requires_grad)

    def run(self, views: Sequence[tuple[Stored, torch.Tensor]], operation: Callable[[list[torch.Tensor]], T]) -> T:
        """Gives the operation a tensor for each view of a weight. What it returns must not share their memory."""
        spans = [weight.span(view) for weight, view in views]
        needs = [weight.uses(*span) for (weight, _), span in zip(views, spans, strict=True)]
        joined = [self._join(weight, need) if len(need) > 1 else None for (weight, _), need in zip(views, needs, strict=True)]
        whole = [need[0] for need in needs if len(need) == 1]
        uses = (c.Use * len(whole))(*whole)

        def operate() -> T:
            leased, tensors = iter(uses), []
            for (weight, view), (lo, _), elements in zip(views, spans, joined, strict=True):
                weight.check_unchanged()
                if elements is None:
                    elements = self.elements_at(next(leased), weight.source.dtype)
                offset = view.storage_offset() - lo if view.numel() else 0
                tensors.append(elements.to(view.dtype).as_strided(view.shape, view.stride(), offset))
            return operation(tensors)

        return self.step(" and ".join(weight.name for weight, _ in views), uses, operate)

    def _join(self, weight: Stored, uses: list[c.Use]) -> torch.Tensor:
        """Copies extents into one tensor of PyTorch's own."""
        joined = torch.empty(len(uses), uses[0].size, dtype=torch.uint8, device=self.device)
        for row, use in zip(joined, uses, strict=True):
            one = (c.Use * 1)(use)
            self.step(weight.name, one, lambda to, at: to.copy_(self.elements_at(at[0], torch.uint8)), row, one)
        return joined.view(-1).view(weight.source.dtype)

    def to_host(self, weight: Stored) -> torch.Tensor:
        """Returns a weight as an ordinary tensor on the CPU, with no copy where its source allows."""
        if (tensor := weight.on_host()) is not None and (weight.source.memory is not None or tensor._version == 0):
            return tensor
        like, source = weight.like, weight.source
        with torch.inference_mode(False), torch.no_grad():
            if source.memory is not None:
                elements = source.memory
            elif source.extents:
                elements = source.map()
            else:  # only the library has it, in its coded form
                pieces = like.as_strided((like.numel(),), (1,)).split(weight.piece)
                elements = torch.cat([self.run([(weight, piece)], lambda t: t[0].to("cpu", copy=True)) for piece in pieces])
            tensor = elements.to(like.dtype).as_strided(like.shape, like.stride())
            if source.memory is None:
                tensor = tensor.data  # whose version is zero until somebody changes it
        weight.on_host = weakref.ref(tensor)  # tied weights have to be one tensor
        return tensor


def _elements_at(device: torch.device, address: int, size: int, dtype: torch.dtype) -> torch.Tensor:
    storage = torch._C._construct_storage_from_data_pointer(address, device, size)
    return torch.empty(0, dtype=dtype, device=device).set_(storage)


@functools.lru_cache(1 << 13)  # making one takes as long as launching a kernel; it owns no memory, and addresses recur
def _view_at(
    device: torch.device, address: int, size: int, dtype: torch.dtype, layout: Layout, requires_grad: bool
) -> torch.Tensor:
    with torch.inference_mode(False):
        return _elements_at(device, address, size, dtype).requires_grad_(requires_grad).as_strided(*layout)


def _close(tracker: Tracker, cleanup: contextlib.ExitStack) -> None:
    with contextlib.suppress(ForkedError):  # the tracker is the parent's
        if tracker._handle in _registered:
            tracker._close(0)  # with no thread, since a finalizer also runs this; it waits only for queued work
        cleanup.close()


def _cuda_stream(index: int) -> Callable[[], int]:
    """Returns the function that tells PyTorch's current stream. Zero is the default one, as it is for the library."""
    is_capturing, raw_stream = torch.cuda.is_current_stream_capturing, torch._C._cuda_getCurrentRawStream

    def current() -> int:
        stream: int = raw_stream(index)
        if stream and is_capturing():  # the default stream cannot be captured
            raise UnsupportedError("CUDA graphs cannot capture an offloaded weight, whose address changes")
        return stream

    return current
