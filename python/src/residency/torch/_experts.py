"""Splits the operations that choose among stacked experts, so that only the chosen ones are fetched, one at a time.

A loop over `weight[expert]` needs nothing from here, since a view fetches only its own pieces.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .. import _library as c
from ._store import Stored

aten = torch.ops.aten
T = TypeVar("T")


def split(func: Any, args: Any, kwargs: Any) -> torch.Tensor | None:
    """Returns the operation's result, or None if it does not choose experts."""
    if func is aten._grouped_mm.default:
        return _grouped_mm(*args, **kwargs)
    if func is aten.index.Tensor:
        return _index(*args)
    return None


def _stack_of(weight: Any) -> Stored | None:
    """Returns the weight's bytes if each index of its first dimension is one piece."""
    stored: Stored | None = getattr(weight, "stored", None)
    return stored if stored and weight.dim() == 3 and len(weight) > 1 and weight.stride(0) == stored.piece else None


def _guess_next(stack: Stored, experts: list[int]) -> list[c.Use]:
    """Notes a choice, and returns the same experts' uses in the next stack, unless the two chose differently last time."""
    before, stack.chosen = stack.chosen, experts
    if stack.next_stack is None or stack.next_stack.chosen != before:
        return []
    return [use for expert in experts for use in stack.next_stack.piece_uses(expert)]


def _one_by_one(weight: Any, experts: list[int], operation: Callable[[int, torch.Tensor], T]) -> list[T]:
    """Gives the operation each expert and its weight, as a stack of one. Its result must not share that memory."""
    stored: Stored = weight.stored
    store, piece, like = stored.store, stored.piece, weight.like
    first, within = divmod(like.storage_offset(), piece)
    needs = [stored.piece_uses(first + expert) for expert in experts]
    store.expect([use for need in needs for use in need] + _guess_next(stored, [first + expert for expert in experts]))
    if len(needs[0]) > 1 or stored.source.dtype != like.dtype:  # each has to be joined or converted
        return [store.run([(stored, like[e : e + 1])], lambda leased, e=e: operation(e, leased[0])) for e in experts]  # type: ignore[misc]
    layout = (1, *like.shape[1:]), like.stride(), within

    def operate(expert: int, use: c.Use) -> T:  # Store.run would take longer than a small expert's upload
        stored.check_unchanged()
        return operation(expert, store.view_at(use, like.dtype, layout))

    steps = [(c.Use * 1)(*need) for need in needs]
    return [store.step(stored.name, uses, operate, expert, uses[0]) for expert, uses in zip(experts, steps, strict=True)]


@functools.cache  # none is ever freed, since a kernel on any stream may still read it
def _offsets(end: int, device: torch.device) -> torch.Tensor:
    """Returns the argument of grouped_mm for one group."""
    with torch.inference_mode(False):
        return torch.tensor([end], dtype=torch.int32, device=device)


def _grouped_mm(rows: Any, weight: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> torch.Tensor | None:
    stored = _stack_of(weight)
    if stored is None or hasattr(rows, "stored") or rows.dim() != 2 or offs is None or bias is not None:
        return None
    ends = offs.tolist()
    groups = {expert: (lo, hi) for expert, (lo, hi) in enumerate(zip([0, *ends], ends, strict=False)) if lo < hi}
    if not groups or len(ends) != len(weight):
        return None

    def multiply(expert: int, leased: torch.Tensor) -> torch.Tensor:
        lo, hi = groups[expert]
        return torch._grouped_mm(rows[lo:hi], leased, _offsets(hi - lo, rows.device), None, out_dtype)

    products = _one_by_one(weight, list(groups), multiply)
    if ends[-1] < len(rows):  # those rows belong to no expert
        products.append(products[0].new_zeros(len(rows) - ends[-1], products[0].shape[1]))
    return torch.cat(products)


def _index(weight: Any, indices: list[Any]) -> torch.Tensor | None:
    stored = _stack_of(weight)
    if stored is None or not weight.is_contiguous() or len(indices) != 1 or indices[0].dtype not in (torch.int32, torch.int64):
        return None
    chosen = indices[0].flatten().tolist()
    result = torch.empty(len(chosen), *weight.shape[1:], dtype=weight.dtype, device=weight.device)
    if not all(-len(weight) <= expert < len(weight) for expert in chosen):
        raise IndexError(f"{stored.name} has {len(weight)} experts, and was indexed by {chosen}")
    copies: dict[int, list[torch.Tensor]] = {}
    for expert, copy in zip(chosen, result, strict=True):
        copies.setdefault(expert % len(weight), []).append(copy)
    if copies:
        _one_by_one(weight, list(copies), lambda expert, leased: [copy.copy_(leased[0]) for copy in copies[expert]])
    return result.view(*indices[0].shape, *weight.shape[1:])
