"""Finds a model's tensors in safetensors files, without reading them."""

import json
from dataclasses import dataclass
from pathlib import Path

import safetensors
import torch

from .._errors import FileError, UnsupportedError
from ._source import Extent, Source

_DTYPES = {
    "BOOL": torch.bool,
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}

# Saving into a used folder can leave the old index or file. Transformers then takes the file, and diffusers the index.
_PREFERRED = (
    "model.safetensors",
    "model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "*.safetensors.index*.json",  # other names, and variants such as fp16
    "*.safetensors",
)


@dataclass(frozen=True)
class Entry:
    """One tensor of a checkpoint."""

    dtype: str
    shape: tuple[int, ...]
    extents: tuple[Extent, ...]

    def source_for(self, name: str, tensor: torch.Tensor) -> Source:
        path, dtype = self.extents[0].path, _DTYPES.get(self.dtype)
        if self.shape != tensor.shape:
            raise FileError(f"{name} has the shape {self.shape} in {path}, and {tuple(tensor.shape)} in the model")
        if dtype is None or (dtype != tensor.dtype and tensor.is_floating_point() and not _is_plain_float(dtype)):
            raise UnsupportedError(f"{name} is quantised: it is {self.dtype} in {path}, and {tensor.dtype} in the model")
        return Source(dtype, self.extents)


def _is_plain_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1


def read_entries(checkpoint: Path) -> dict[str, Entry]:
    """Lists the tensors of a file, or of a folder as Hugging Face's libraries save one."""
    entries: dict[str, Entry] = {}
    for file in _files_of(checkpoint):
        found = _entries_of(file.absolute())
        if twice := found.keys() & entries.keys():
            raise FileError(f"{min(twice)} is in {file} and in another file of the checkpoint")
        entries |= found
    return entries


def _files_of(checkpoint: Path) -> list[Path]:
    if not checkpoint.is_dir():
        return [checkpoint]
    file = _choose(checkpoint)
    if file.suffix == ".safetensors":
        return [file]
    try:
        return [checkpoint / name for name in sorted(set(json.loads(file.read_bytes())["weight_map"].values()))]
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise FileError(f"{file} is not an index with a weight_map: {error!r}") from error


def _choose(folder: Path) -> Path:
    """Returns the index or the file that from_pretrained would read, or else the only one."""
    for pattern in _PREFERRED:
        if len(found := list(folder.glob(pattern))) == 1:
            return found[0]
        if found:
            break
    raise FileError(f"{folder} needs one safetensors file or index, and has {sorted(f.name for f in found) or 'none'}")


def _entries_of(path: Path) -> dict[str, Entry]:
    try:
        # The package judges the file, but does not tell where its tensors are.
        with safetensors.safe_open(path, "numpy"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
    except (OSError, safetensors.SafetensorError) as error:
        raise FileError(f"{path} is not a safetensors file that can be read: {error}") from error
    header.pop("__metadata__", None)
    entries = {}
    for name, fields in header.items():
        lo, hi = fields["data_offsets"]
        entries[name] = Entry(fields["dtype"], tuple(fields["shape"]), (Extent(str(path), start + lo, hi - lo),))
    return entries
