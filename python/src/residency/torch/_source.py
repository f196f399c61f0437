"""Where the bytes of one tensor are."""

import os
from dataclasses import dataclass
from typing import IO

import torch

from .._errors import FileError

_READ_BYTES = 16 << 20


@dataclass(frozen=True)
class Extent:
    """Bytes of a file."""

    path: str
    offset: int
    size: int


@dataclass
class Source:
    """A tensor's elements, in the order of its storage. They are in `memory`, or else in `extents`, one after another."""

    dtype: torch.dtype  # of those elements, which need not be the model's
    extents: tuple[Extent, ...] = ()
    memory: torch.Tensor | None = None

    def read(self, device: torch.device) -> torch.Tensor:
        """Copies the extents to a device, through a small piece of the host."""
        whole = torch.empty(sum(e.size for e in self.extents), dtype=torch.uint8, device=device)
        through = torch.empty(min(len(whole), _READ_BYTES), dtype=torch.uint8, device="cpu")
        for extent, part in zip(self.extents, whole.split([e.size for e in self.extents]), strict=True):
            with open(extent.path, "rb") as file:
                file.seek(extent.offset)
                for piece in part.split(_READ_BYTES):
                    if file.readinto(through[: len(piece)].numpy().data) != len(piece):
                        raise FileError(f"{extent.path} has been truncated")
                    piece.copy_(through[: len(piece)])
        return whole.view(self.dtype)

    def map(self) -> torch.Tensor:
        """Returns the extents on the CPU. A single one takes no memory until it is touched, and writes do not reach its file."""
        extent = self.extents[0]
        if len(self.extents) > 1 or os.path.getsize(extent.path) < extent.offset + extent.size:
            return self.read(torch.device("cpu"))
        storage = torch.UntypedStorage.from_file(extent.path, False, extent.offset + extent.size)[extent.offset :]
        return torch.empty(0, dtype=self.dtype, device="cpu").set_(storage)


def elements_of(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Returns a tensor's elements on the CPU, in the order that they have in `like`. It copies only if it must."""
    tensor = tensor.detach()
    if not tensor.is_cpu or tensor.stride() != like.stride() or tensor.is_inference():
        tensor = torch.empty_like(like, device="cpu").copy_(tensor)
    return tensor.as_strided((tensor.numel(),), (1,))


def append_to(file: IO[bytes], elements: torch.Tensor) -> Source:
    """Writes elements to the end of a file, which needs no name."""
    extent = Extent(f"/dev/fd/{file.fileno()}", file.tell(), elements.nbytes)
    file.write(elements.view(torch.uint8).numpy().data)
    file.write(bytes(-file.tell() % 64))  # so that the next can be mapped
    file.flush()
    return Source(elements.dtype, (extent,))
