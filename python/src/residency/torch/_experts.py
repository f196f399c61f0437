"""Splits the operations that choose among stacked experts, so that only the chosen ones are fetched, one at a time.

A loop over `weight[expert]` needs nothing from here, since a view fetches only its own pieces.
"""

from typing import Any

import torch

from ._store import Stored

aten = torch.ops.aten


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


def _expect(stored: Stored, like: torch.Tensor, experts: list[int]) -> None:
    stored.store.expect([use for expert in experts for use in stored.uses(*stored.span(like[expert]))])


def _grouped_mm(rows: Any, weight: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> torch.Tensor | None:
    stored = _stack_of(weight)
    if stored is None or hasattr(rows, "stored") or rows.dim() != 2 or offs is None or bias is not None:
        return None
    ends = offs.tolist()
    groups = {expert: (lo, hi) for expert, (lo, hi) in enumerate(zip([0, *ends], ends, strict=False)) if lo < hi}
    if not groups or len(ends) != len(weight):
        return None
    _expect(stored, weight.like, list(groups))

    def multiply(expert: int, lo: int, hi: int) -> torch.Tensor:
        group, end = rows[lo:hi], offs[expert : expert + 1] - lo
        one = [(stored, weight.like[expert : expert + 1])]
        return stored.store.run(one, lambda leased: torch._grouped_mm(group, leased[0], end, None, out_dtype))

    products = [multiply(expert, lo, hi) for expert, (lo, hi) in groups.items()]
    if ends[-1] < len(rows):  # those rows belong to no expert
        products.append(products[0].new_zeros(len(rows) - ends[-1], products[0].shape[1]))
    return torch.cat(products)


def _index(weight: Any, indices: list[Any]) -> torch.Tensor | None:
    stored = _stack_of(weight)
    if stored is None or not weight.is_contiguous() or len(indices) != 1 or indices[0].dtype not in (torch.int32, torch.int64):
        return None
    chosen = indices[0].flatten().tolist()
    result = torch.empty(len(chosen), *weight.shape[1:], dtype=weight.dtype, device=weight.device)
    copies: dict[int, list[torch.Tensor]] = {}
    for expert, copy in zip(chosen, result, strict=True):
        copies.setdefault(expert, []).append(copy)
    _expect(stored, weight.like, list(copies))

    def fill(expert: int) -> None:
        stored.store.run([(stored, weight.like[expert])], lambda leased: [copy.copy_(leased[0]) for copy in copies[expert]])

    for expert in copies:
        fill(expert)
    return result.view(*indices[0].shape, *weight.shape[1:])
