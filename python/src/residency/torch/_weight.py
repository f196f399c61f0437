"""The tensor that stands for a streamed weight."""

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, cast

import torch
from torch.nn import functional
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from .. import _library as c
from .._errors import UnsupportedError
from . import _experts
from ._store import Stored

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_VIEWS = torch._C.DispatchKey.ADInplaceOrView
_CAN_BECOME_DATA = aten._has_compatible_shallow_copy_type.default  # PyTorch's check of `tensor.data = data`
_SHARING = "making it another tensor's data: assign the parameter itself, or a clone"
_F = TypeVar("_F", bound=Callable[..., Any])


def _uncompiled(function: _F) -> _F:
    """Keeps torch.compile out of a step, since a graph could keep the leased tensor."""
    return cast(_F, torch.compiler.disable(function, reason="it uses a weight that residency has offloaded"))


class Weight(torch.Tensor):
    """A tensor with no memory. Each operation on it leases its bytes, and a view of it is another `Weight`.

    Hooks on modules would miss a weight that is read outside its module, or that autograd has saved. This class has no
    `__torch_function__`, since PyTorch would then leave its fused paths, which round differently.
    """

    stored: Stored
    like: torch.Tensor  # the same view of `stored.like`

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: type["Weight"], stored: Stored, like: torch.Tensor) -> "Weight":
        self: Weight = torch.Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=stored.store.device
        )
        torch._C._set_throw_on_mutable_data_ptr(self)  # or C++ would get a null address
        self.stored, self.like = stored, like
        return self

    @classmethod
    @_uncompiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if torch._C._is_tracing():  # the tracer looks inside this operation, and would keep the leased tensor
            raise UnsupportedError(f"torch.jit.trace cannot record {func} on an offloaded weight")
        if func.is_view:
            return _view(func, args, kwargs)
        if func._schema.is_mutable:
            if func is aten.set_.source_Tensor and args[0] is args[1]:  # register_parametrization does this
                return args[0]
            _refuse_writes(func, args, kwargs)
        if (result := _experts.split(func, args, kwargs)) is not None:
            return result
        return _run(func, args, kwargs)

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if value is not self:  # which is what Module.to assigns if it has nothing to do
            self.refuse("replacing its data, as moving or converting the model does: close the handle first")

    def refuse(self, what: str) -> NoReturn:
        raise UnsupportedError(f"{self.stored.name} is offloaded, which rules out {what}")

    def tolist(self) -> Any:
        return self.clone().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.clone().numpy(force=force)

    def data_ptr(self) -> NoReturn:
        self.refuse("taking its address, as Triton kernels and extensions do")

    def untyped_storage(self) -> NoReturn:
        self.refuse("using its storage: clone it first")

    def __dlpack__(self, *_: Any, **__: Any) -> NoReturn:
        self.refuse("giving its address to another library: clone it first")

    def share_memory_(self) -> NoReturn:
        self.refuse("sharing it with other processes")

    def __format__(self, format_spec: str) -> str:
        return format(self.item() if self.dim() == 0 else repr(self), format_spec)

    def __deepcopy__(self, memo: Any) -> NoReturn:
        self.refuse("copying the model: use its state_dict()")

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        self.refuse("pickling it: save the model's state_dict()")

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Weight({self.stored.name}, size={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"


_FIRST = "PythonTLSSnapshot"  # PyTorch dispatches on this key before all others, and plain tensors do not have it
_kernels = torch.library.Library("aten", "IMPL")


def _guard_sharing(func: Any) -> None:
    """Keeps a plain tensor from taking a weight's memory, which is null or else leased, through an operation."""
    original = torch.library.get_kernel(func, _FIRST)

    def kernel(keys: torch.DispatchKeySet, tensor: torch.Tensor, data: torch.Tensor, *rest: Any) -> Any:
        if isinstance(data, Weight) and not isinstance(tensor, Weight):
            data.refuse(_SHARING)
        if isinstance(tensor, Weight) and func is _CAN_BECOME_DATA:  # Module.to asks this, and it needs no lease
            return func._op_dk(_COMPOSITE, tensor, data)
        return original.call_boxed(keys, tensor, data, *rest)

    _kernels.impl(func, kernel, _FIRST, with_keyset=True)


# Weight.__torch_dispatch__ cannot refuse these, since it sees them only in inference mode.
_guard_sharing(_CAN_BECOME_DATA)
_guard_sharing(aten.set_.source_Tensor_storage_offset)


def _view(func: Any, args: Any, kwargs: Any) -> Any:
    if func.has_kernel_for_dispatch_key(_COMPOSITE):  # such as reshape, which may copy; only inference mode leaves it whole
        return func._op_dk(_COMPOSITE, *args, **kwargs)
    weight = args[0]
    if func is aten.view.dtype or func in (aten.view_as_real.default, aten.view_as_complex.default, aten._conj.default):
        return func(weight.clone(), *args[1:], **kwargs)
    with torch.inference_mode(weight.is_inference()):  # a view is of its base's sort
        result = func(weight.like, *args[1:], **kwargs)
        if isinstance(result, torch.Tensor):
            return Weight(weight.stored, result)
        return [Weight(weight.stored, like) for like in result]


def _refuse_writes(func: Any, args: Any, kwargs: Any) -> None:
    for i, argument in enumerate(func._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            for written in tree_flatten(args[i] if i < len(args) else kwargs.get(argument.name))[0]:
                if isinstance(written, Weight):
                    written.refuse(f"changing it ({func}): freeze it before offload(), or close the handle first")
    if func is aten.set_.source_Tensor:  # the target would keep the leased memory
        args[1].refuse(_SHARING)


def _run(func: Any, args: Any, kwargs: Any) -> Any:
    flat, layout = tree_flatten((args, kwargs))
    at = [i for i, value in enumerate(flat) if isinstance(value, Weight)]
    store = flat[at[0]].stored.store
    for i in at[1:]:
        if flat[i].stored.store is not store:  # holding two stores' locks could deadlock
            flat[i] = flat[i].clone()
            at.remove(i)

    def operate(tensors: list[torch.Tensor]) -> Any:
        for i, tensor in zip(at, tensors, strict=True):
            flat[i] = _as_parameter(tensor) if flat[i].requires_grad and torch.is_inference_mode_enabled() else tensor
        real_args, real_kwargs = tree_unflatten(flat, layout)
        with torch._C._SetExcludeDispatchKeyGuard(_VIEWS, not torch.is_inference_mode_enabled()):
            result = func(*real_args, **real_kwargs)
        return tree_map_only(torch.Tensor, lambda r: r.clone() if any(_shares(r, t) for t in tensors) else r, result)

    return store.run([(flat[i].stored, flat[i].like) for i in at], operate)


def _shares(result: torch.Tensor, leased: torch.Tensor) -> bool:
    return bool(torch._C._is_alias_of(result, leased))  # type: ignore[attr-defined]


def _as_parameter(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the same memory in a tensor that requires grad, as do its views. By that, matmul picks its kernel.

    Inference mode needs this, since there an operation such as linear arrives before it has made that choice.
    """
    with torch.inference_mode(False):
        storage, offset = tensor.untyped_storage(), tensor.storage_offset()
        return (
            torch.empty(0, dtype=tensor.dtype, device=tensor.device)
            .set_(storage, offset, tensor.shape, tensor.stride())
            .requires_grad_()
        )


def linear_forward(module: torch.nn.Linear) -> Callable[[torch.Tensor], torch.Tensor] | None:
    """Returns a `forward` that does the same as the module's, without the two dispatches to Python that take most of its time."""
    weight = module.weight
    if not isinstance(weight, Weight) or weight.stored.source.dtype != weight.dtype or len(weight.stored.source.extents) > 1:
        return None
    stored, like, store = weight.stored, weight.like, weight.stored.store
    uses = (c.Use * 1)(*stored.uses(0, like.numel()))
    use, layout = uses[0], (like.shape, like.stride(), 0)
    parameters: dict[str, Any] = module._parameters
    is_grad_enabled, function_modes = torch.is_grad_enabled, torch._C._is_torch_function_mode_enabled
    is_tracing, dispatch_modes = torch._C._is_tracing, torch._C._len_torch_dispatch_stack
    transforms = torch._C._are_functorch_transforms_active

    def operate(input: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        stored.check_unchanged()
        # See _as_parameter for requires_grad. It has to be a view, or autocast would keep a copy for every lease.
        return functional.linear(input, store.view_at(use, like.dtype, layout, weight.requires_grad), bias)

    @_uncompiled
    def forward(input: torch.Tensor) -> torch.Tensor:
        bias = parameters["bias"] if "bias" in parameters else module.bias  # noqa: SIM401 (module.bias is slow)
        # Autograd, a tracer, a mode or a subclass could keep the leased tensor, so those get the Weight. Under vmap or
        # forward differentiation, autograd records an input that does not say that it requires grad.
        if (
            is_grad_enabled()
            or type(input) is not torch.Tensor
            or type(bias) is Weight  # steps do not nest
            or is_tracing()
            or dispatch_modes()
            or function_modes()
            or transforms()  # under which the leased tensor cannot be made
            or parameters.get("weight") is not weight
        ):
            return functional.linear(input, module.weight, bias)
        return store.step(stored.name, uses, operate, input, bias)

    return forward
