"""The places in models that have tensors, and where their values come from."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from .._errors import FileError, InvalidError, UnsupportedError
from . import _transformers
from ._checkpoint import Entry, read_entries
from ._source import Source
from ._weight import Weight

_replaced = WeakIdKeyDictionary()  # the names of parameters that have left their model, and that something still refers to


@functools.cache
def _watch_optimizers() -> None:
    """Makes an optimizer raise if it has a parameter that was replaced, and would silently never get a gradient."""

    def check(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for group in optimizer.param_groups if _replaced else ():
            for parameter in group["params"]:
                if parameter in _replaced:
                    raise UnsupportedError(
                        f"the optimizer has {_replaced[parameter]}, which offloading has replaced: "
                        "freeze it before offload(), or make the optimizer anew"
                    )

    register_optimizer_step_pre_hook(check)


@dataclass
class Slots:
    """One tensor, and every place that has it. Tied weights have several."""

    name: str
    tensor: torch.Tensor
    source: Source | None  # None if the value is the tensor's own
    places: list[tuple[nn.Module, str]] = field(default_factory=list)

    @property
    def is_parameter(self) -> bool:
        module, name = self.places[0]
        return name in module._parameters

    def fill(self, value: torch.Tensor) -> None:
        if self.is_parameter:
            value = nn.Parameter(value, self.tensor.requires_grad)
            if self.tensor.requires_grad:
                _replaced[self.tensor] = self.name
                _watch_optimizers()
        self.put(value)

    def put(self, tensor: torch.Tensor) -> None:
        _replaced.pop(tensor, None)
        for module, name in self.places:
            setattr(module, name, tensor)

    def undo(self) -> Callable[[], None]:
        """Returns a function that puts the tensor back as it is now, after `fill` or `Module.to`."""
        tensor: torch.Tensor = getattr(*self.places[0])
        moved = [(t, t.data) for t in (tensor, tensor.grad if self.is_parameter else None) if t is not None]

        def undo() -> None:
            for t, data in moved:
                if t.device != data.device:
                    t.data = data
            self.put(tensor)

        return undo


def models_of(given: Any) -> dict[str, nn.Module]:
    """Names the models in what `offload` was given. A single one has the empty name."""
    if isinstance(given, nn.Module):
        return {"": given}
    if isinstance(given, list | tuple):
        models = {str(i): model for i, model in enumerate(given)}
    else:  # a pipeline's components include its scheduler and its tokenizer
        named = getattr(given, "components", given)
        models = {str(k): m for k, m in named.items() if isinstance(m, nn.Module)} if isinstance(named, Mapping) else {}
    for model in models.values() or [given]:
        if not isinstance(model, nn.Module):
            raise InvalidError(
                f"model is a {type(model).__name__}: give a torch.nn.Module, a list or a dict of them, or a pipeline"
            )
    return models


def find_slots(models: dict[str, nn.Module], checkpoint: str | os.PathLike[str] | None) -> list[Slots]:
    """Lists the models' tensors in their order. It changes nothing."""
    found: dict[tuple[int, Entry | None], Slots] = {}
    for prefix, model in models.items():
        tensors = list(_tensors_of(model))
        entries = {} if checkpoint is None else read_entries(Path(checkpoint, prefix))
        if entries and _transformers.is_transformer(model):
            entries = _transformers.rename(model, entries)
        tied = {id(tensor): entries[path] for path, _, _, tensor in tensors if path in entries}
        for path, module, attribute, tensor in tensors:
            name = f"{prefix}.{path}" if prefix else path
            saved = attribute not in module._non_persistent_buffers_set
            entry = entries.get(path, tied.get(id(tensor))) if saved else None
            key = (id(tensor), entry)
            if key not in found:
                if entry is None and checkpoint is not None and attribute in module._parameters:
                    hint = ". Adapters rename tensors, so add them after offload()" if hasattr(model, "peft_config") else ""
                    raise FileError(f"the checkpoint {checkpoint} has no tensor {name}{hint}")
                value = tensor if entry or not tensor.is_meta else _compute(model, path, name, saved)
                found[key] = Slots(name, value, entry.source_for(name, tensor) if entry else None)
            found[key].places.append((module, attribute))
    return list(found.values())


def _compute(model: nn.Module, path: str, name: str, saved: bool) -> torch.Tensor:
    if saved:
        raise InvalidError(f"{name} is on the meta device, so it needs a checkpoint that has it")
    if (value := _transformers.compute_buffer(model, path)) is None:
        raise UnsupportedError(
            f"the buffer {name} is on the meta device, and is in no checkpoint: "
            "build the model under accelerate.init_empty_weights(), which leaves buffers on the CPU"
        )
    return value


def _tensors_of(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, torch.Tensor]]:
    for prefix, module in model.named_modules(remove_duplicate=False):
        _check_module(prefix or "the model", module)
        for attribute, tensor in (module._parameters | module._buffers).items():
            if tensor is not None:
                path = f"{prefix}.{attribute}" if prefix else attribute
                _check_tensor(path, tensor)
                yield path, module, attribute, tensor


def _check_module(name: str, module: nn.Module) -> None:
    if isinstance(module, torch.jit.ScriptModule):
        raise UnsupportedError(f"{name} is TorchScript, which cannot be offloaded")
    if hasattr(module, "_packed_params"):
        raise UnsupportedError(f"{name} is a quantised {type(module).__name__}, whose packed weights cannot be offloaded")
    if hasattr(module, "_hf_hook"):
        raise UnsupportedError(f"accelerate already places {name}: load the model with no device_map")


def _check_tensor(name: str, tensor: torch.Tensor) -> None:
    if isinstance(tensor, Weight):
        raise InvalidError(f"{name} is offloaded already: close that handle first, or give all the models to one call")
    if tensor.is_quantized:
        raise UnsupportedError(f"{name} is a quantised tensor ({tensor.dtype}), which cannot be offloaded")
    if tensor.layout != torch.strided:
        raise UnsupportedError(f"{name} is a sparse tensor ({tensor.layout}), which cannot be offloaded")
    if type(tensor) not in (torch.Tensor, nn.Parameter):
        raise UnsupportedError(f"{name} is a {type(tensor).__name__}: quantised and other tensor subclasses cannot be offloaded")
