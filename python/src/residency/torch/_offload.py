"""`offload` and its handle."""

import contextlib
import os
import tempfile
import weakref
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from .._arguments import parse_device, parse_size
from .._errors import ClosedError, DeviceError, InvalidError, OutOfMemoryError
from .._tracker import Stats, Tracker
from ._slots import Slots, find_slots, models_of
from ._source import Source, append_to, elements_of
from ._store import Store, Stored
from ._transformers import generation_config
from ._weight import Weight, linear_forward

_CUDA_UNIT = 2 << 20  # the driver allocates in these, and the library would round a budget up to one
_ALIGNMENT = 64  # an expert that started elsewhere when resident could get another kernel, which rounds differently


def offload(
    model: Any,
    device: str | torch.device = "cuda",
    device_budget: int | str | None = None,
    host_budget: int | str | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    compress: bool = False,
) -> "Offload":
    """Changes a model in place, so that it runs on a device with only some of its weights there.

    Args:
        model: A module. A list or a dict of modules, or a diffusers pipeline, shares the budgets.
        device: "cuda", "cuda:N", "cpu", or "sim", which takes a device's path with CPU tensors.
        device_budget: The most that weights take of the device, in bytes or as text such as "6GiB". The default is
            three quarters of what is free.
        host_budget: The most that weights take of the host. With no checkpoint, they are moved to a temporary file.
        checkpoint: A Hugging Face folder or a safetensors file to read weights from, as they are needed. The model
            may then be on the meta device. For several models it has a folder for each name.
        compress: Keeps bfloat16 weights in three quarters of their size, with no loss.

    After an error the model is as it was.
    """
    kind, index = parse_device(device)
    budget, host_bytes = parse_size(device_budget, "device_budget"), parse_size(host_budget, "host_budget")
    if kind == "cpu" and budget:
        raise InvalidError('device="cpu" has no device_budget: give host_budget')
    target = _cuda_device(index) if kind == "cuda" else torch.device("cpu")
    with torch.inference_mode(False), torch.no_grad(), contextlib.ExitStack() as on_error:
        models = models_of(model)
        slots = find_slots(models, checkpoint)
        settings = {m: generation_config(m, Path(checkpoint, name)) for name, m in models.items()} if checkpoint else {}
        if kind == "cuda" and not budget:
            budget = _default_budget(target, slots)

        tracker = on_error.enter_context(Tracker(host_budget))
        memory = tracker.host if kind == "cpu" else tracker.attach(str(target) if kind == "cuda" else kind, budget or None)
        store = Store(tracker, memory, target)
        on_error.callback(store.close)
        budget = budget or memory.stats()["budget"]
        in_place = kind == "cpu" and checkpoint is None and not host_bytes  # there is nowhere else for the weights
        staying, streamed = (slots, []) if in_place else _divide(slots, budget)
        resident = sum(s.tensor.nbytes for s in staying)
        weights = []
        if streamed:
            room = budget - resident
            memory.set_budget(room - room % _CUDA_UNIT if kind == "cuda" and room > _CUDA_UNIT else room)
            weights = _describe(store, streamed, to_file=bool(host_bytes))
            store.load(weights, compress)
        values = [s.source.read(target).view(s.tensor.shape).to(s.tensor.dtype) if s.source else s.tensor for s in staying]

        handle = Offload(store, list(models.values()), budget, resident)
        on_error.callback(handle._remove_hooks)
        for slot in slots:
            on_error.callback(slot.undo())
        for slot, value in zip(staying, values, strict=True):
            if slot.source or not slot.is_parameter:  # other parameters stay the objects that an optimizer may have
                slot.fill(value.to(target))
        for slot, stored in zip(streamed, weights, strict=True):
            handle._install(slot, stored)
        for root in models.values():
            root._apply(lambda tensor: tensor.to(target))
        on_error.pop_all()
    for root, config in settings.items():
        if config is not None:
            root.generation_config = config
    if kind == "cuda":
        torch.cuda.empty_cache()  # the library cannot use what PyTorch caches of the weights that have left
    return handle


def _cuda_device(index: int | None) -> torch.device:
    if (index or 0) >= torch.cuda.device_count():
        raise DeviceError(f'PyTorch has no CUDA device {index or 0}; device="cpu" needs none')
    return torch.device("cuda", torch.cuda.current_device() if index is None else index)


def _default_budget(device: torch.device, slots: list[Slots]) -> int:
    torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info(device)[0] + sum(s.tensor.nbytes for s in slots if s.tensor.device == device)
    return free * 3 // 4


def _piece_of(slots: Slots) -> int:
    """Returns how many elements are fetched together: one expert of a stack, or else all."""
    tensor, (module, _) = slots.tensor, slots.places[0]
    stacked = tensor.dim() == 3 and tensor.is_contiguous() and not isinstance(module, nn.modules.conv._ConvNd)
    return tensor.stride(0) if stacked and len(tensor) > 1 and tensor[0].nbytes % _ALIGNMENT == 0 else tensor.numel()


def _is_stack(slots: Slots) -> bool:
    """Reports whether the tensor is a stack: the experts of a layer, one for each index of its first dimension."""
    return _piece_of(slots) < slots.tensor.numel()


def _divide(slots: list[Slots], budget: int) -> tuple[list[Slots], list[Slots]]:
    """Returns the tensors that stay on the device as ordinary ones, and those that are streamed."""
    if sum(s.tensor.nbytes for s in slots) <= budget:
        return slots, []

    def can_stream(s: Slots) -> bool:
        # Buffers change, vectors are not worth a step, and cuDNN needs the addresses of a recurrent layer.
        return s.is_parameter and s.tensor.dim() > 1 and s.tensor.numel() > 0 and not isinstance(s.places[0][0], nn.RNNBase)

    def is_frozen(s: Slots) -> bool:
        return not s.tensor.requires_grad

    # Every token needs the weights that are not stacks, so those stay if they leave half of the budget for popular experts.
    # Some models use a stack whole. So if one fits the budget, they must also leave twice its size, for `compress`
    # has it on the device both coded and decoded.
    stack = max((s.tensor.nbytes for s in slots if can_stream(s) and _is_stack(s)), default=0)
    beside_stacks = min(budget // 2, budget - 2 * stack) if stack <= budget else budget // 2
    # Each row has the rules that a streamed weight meets, and the most that the others may take. The first that fits is
    # used, so what is trained stays if it can.
    for rules, most in (
        ([is_frozen, _is_stack], beside_stacks),
        ([is_frozen], budget),
        ([_is_stack], beside_stacks),
        ([], budget),
    ):
        staying: list[Slots] = []
        streamed: list[Slots] = []
        for s in slots:
            (streamed if can_stream(s) and all(rule(s) for rule in rules) else staying).append(s)
        resident = sum(s.tensor.nbytes for s in staying)
        piece, name = max(((_piece_of(s) * s.tensor.itemsize, s.name) for s in streamed), default=(0, "no weight"))
        if resident <= min(most, budget - piece):
            return staying, streamed
    raise OutOfMemoryError(f"the budget is {budget} B, but {name} needs {piece} B at once, and vectors and buffers {resident} B")


def _describe(store: Store, streamed: list[Slots], to_file: bool) -> list[Stored]:
    weights, storages, file = [], set(), None
    last_stack: dict[tuple[nn.Module, int], Stored] = {}  # by module and count of experts
    for slot in streamed:
        source = slot.source
        like = torch.empty_like(
            slot.tensor, device="meta", memory_format=torch.contiguous_format if source else torch.preserve_format
        )
        if source is None and to_file:
            file = file or store.cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            source = append_to(file, elements_of(slot.tensor, like))
        elif source is None:
            elements = elements_of(slot.tensor, like)
            if elements.untyped_storage().data_ptr() in storages:  # buffers must not overlap
                elements = elements.clone()
            storages.add(elements.untyped_storage().data_ptr())
            source = Source(like.dtype, memory=elements)
        weights.append(Stored(store, slot.name, like, source, _piece_of(slot)))
        if _is_stack(slot):
            key = slot.places[0][0], len(like)
            if key in last_stack:
                last_stack[key].next_stack = weights[-1]
            last_stack[key] = weights[-1]
    return weights


def _put_on_host(module: nn.Module, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
    """Makes state_dict give ordinary tensors, which can be saved and outlast the offload."""
    for name, weight in module._parameters.items():
        if isinstance(weight, Weight) and state.get(prefix + name, weight) is not weight:  # it is itself under keep_vars
            state[prefix + name] = weight.stored.store.to_host(weight.stored)


def _follow(place: tuple[nn.Module, str]) -> tuple[nn.Module, str]:
    """Returns where a parameter is now. A parametrization moves it."""
    module, name = place
    return (module.get_submodule(f"parametrizations.{name}"), "original") if is_parametrized(module, name) else place


class _RefuseMeta:
    """Keeps a model from running until it has weights again. Given some on meta, `linear` returns uninitialised memory."""

    def __init__(self, model: nn.Module) -> None:
        self._hook = model.register_forward_pre_hook(self)

    def __call__(self, model: nn.Module, _: Any) -> None:
        if name := next((name for name, p in model.named_parameters() if p.is_meta), None):
            raise ClosedError(f"{name} went back to the meta device when the offload was closed: offload or load the model again")
        self._hook.remove()


class Offload:
    """The handle that `offload` returns. The model stays offloaded until `close`, whether or not the handle is kept."""

    def __init__(self, store: Store, models: list[nn.Module], budget: int, resident: int) -> None:
        self._store, self._budget, self._resident = store, budget, resident
        self._homes = [(m, next((p.device for p in m.parameters()), store.device)) for m in models]
        self._streamed: list[tuple[Slots, torch.device, weakref.ref[torch.Tensor]]] = []
        self._hooks: dict[nn.Module, torch.utils.hooks.RemovableHandle] = {}
        self._forwards: dict[nn.Module, object] = {}
        self._last_stats: Stats | None = None

    def _install(self, slot: Slots, stored: Stored) -> None:
        self._streamed.append((slot, slot.tensor.device, weakref.ref(slot.tensor)))
        slot.fill(Weight(stored, stored.like))
        slot.tensor = getattr(*slot.places[0])  # which lets go of the original
        for module, _ in slot.places:
            if module not in self._hooks:
                self._hooks[module] = module.register_state_dict_post_hook(_put_on_host)
            plain = isinstance(module, nn.Linear) and getattr(module.forward, "__func__", None) is nn.Linear.forward
            if plain and (forward := linear_forward(module)):  # type: ignore[arg-type]
                self._forwards[module] = module.forward = forward

    def _remove_hooks(self) -> None:
        for module, hook in self._hooks.items():
            hook.remove()
            if module in self._forwards and module.forward is self._forwards[module]:
                del module.forward
        self._hooks, self._forwards = {}, {}

    def stats(self) -> Stats:
        """Returns figures since `offload`, in bytes or as counts. After `close` they stay as they were."""
        if self._last_stats is not None:
            return Stats(self._last_stats)
        memory, host = self._store.memory, self._store.tracker.host
        own, resident = memory.stats(), self._resident
        on_device = memory is not host
        sizes = {
            "device_budget": self._budget if on_device else 0,
            "device_peak": resident + own["peak"] if on_device else 0,
            "host_peak": host.stats()["peak"] if on_device else resident + own["peak"],
            "resident": resident,
            "uploaded": resident + own["uploaded"] if on_device else 0,
        }
        return Stats(
            sizes | {name: own[name] for name in ("hits", "misses", "evictions", "prefetches_used", "prefetches_wasted")}
        )

    def close(self) -> None:
        """Frees the device, and puts the model back where it was. A second call does nothing.

        Of a model from the meta device, streamed weights go back there, and the other tensors to the CPU. It then
        refuses to run until it is offloaded or loaded again.
        """
        if self._last_stats is not None:
            return
        stats, store = self.stats(), self._store
        with torch.inference_mode(False), torch.no_grad():
            values = [self._restore(slot.tensor, home) for slot, home, _ in self._streamed]
            store.close()
            for (slot, home, reference), value in zip(self._streamed, values, strict=True):
                slot.places = [place for place in map(_follow, slot.places) if getattr(*place, None) is slot.tensor]
                if slot.places and (original := reference()) is not None and not original.is_inference():
                    original.data = value.to(home)  # an optimizer may still have this object
                    slot.put(original.requires_grad_(slot.tensor.requires_grad))
                elif slot.places:
                    slot.fill(value)
            self._remove_hooks()
            self._last_stats, self._streamed = stats, []
            for model, home in self._homes:
                model._apply(lambda t, to="cpu" if home.type == "meta" else home: t if t.is_meta else t.to(to))
                if any(p.is_meta for p in model.parameters()):
                    _RefuseMeta(model)

    def _restore(self, weight: Any, home: torch.device) -> torch.Tensor:
        stored: Stored = weight.stored
        if home.type == "meta":
            return torch.empty_like(stored.like)
        value = self._store.to_host(stored)
        return value.clone() if stored.source.extents and home.type == "cpu" else value  # or it would still be the file

    def __enter__(self) -> "Offload":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
