"""What `from_pretrained` of transformers does beyond reading tensors by name."""

import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from .._errors import FileError, UnsupportedError
from ._checkpoint import Entry


def is_transformer(model: torch.nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)


def rename(model: Any, entries: dict[str, Entry]) -> dict[str, Entry]:
    """Gives a checkpoint's tensors the names that they have in the model, and joins experts that were saved one by one."""
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    rules, wanted = conversion_mapping.get_model_conversion_mapping(model), model.state_dict()
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    renamed: dict[str, Entry] = {}
    converted: dict[str, dict[str, list[Entry]]] = defaultdict(lambda: defaultdict(list))
    for key in sorted(entries, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, wanted)
        if name not in wanted:
            name, pattern = key, None
        if pattern is None:
            renamed[name] = entries[key]
        else:
            converted[name][pattern].append(entries[key])
    for name, by_pattern in converted.items():
        converter = next(rule for rule in converters if by_pattern.keys() <= set(rule.source_patterns))
        renamed[name] = _join(name, converter.operations, [by_pattern[pattern] for pattern in converter.source_patterns])
    for target, source in model.all_tied_weights_keys.items():
        if source in renamed:
            renamed.setdefault(target, renamed[source])
    return renamed


def generation_config(model: Any, folder: Path) -> Any:
    """Returns the folder's settings for `generate`, or None if it has none or the model was given its own."""
    file = folder / "generation_config.json"
    if not is_transformer(model) or not model.can_generate() or not file.is_file():
        return None
    kind = type(model.generation_config)
    try:
        return kind.from_pretrained(folder) if model.generation_config == kind.from_model_config(model.config) else None
    except (OSError, ValueError) as error:
        raise FileError(f"{file} cannot be read: {error}") from error


def _join(name: str, operations: list[Any], lists: list[list[Entry]]) -> Entry:
    """Stacks each list of experts, and concatenates the stacks along their rows. That only puts extents in order."""
    steps = [(type(operation).__name__, getattr(operation, "dim", None)) for operation in operations]
    if steps != [("MergeModulelist", 0), ("Concatenate", 1)][: len(lists)]:
        raise UnsupportedError(
            f"{name} is converted when it is loaded, by {[step for step, _ in steps]}: "
            "load the model with from_pretrained, or save it with save_original_format=False"
        )
    parts = [entry for entries in lists for entry in entries]
    if len({len(entries) for entries in lists}) != 1 or len({(entry.dtype, entry.shape) for entry in parts}) != 1:
        raise FileError(f"the experts of {name} are not all in the checkpoint, or differ in shape or type")
    rows, *rest = parts[0].shape
    extents = tuple(entry.extents[0] for expert in zip(*lists, strict=True) for entry in expert)
    return Entry(parts[0].dtype, (len(lists[0]), rows * len(lists), *rest), extents)


def compute_buffer(model: torch.nn.Module, path: str) -> torch.Tensor | None:
    """Returns the value of a buffer that is never saved, such as rotary frequencies, if the model can compute it."""
    *parents, name = path.split(".")
    lineage = [model.get_submodule(".".join(parents[:depth])) for depth in range(len(parents) + 1)]
    owner: Any = next((module for module in reversed(lineage) if is_transformer(module)), None)
    module = lineage[-1]
    if owner is None or not all(p.is_meta for p in module.parameters()):  # or they would be initialised too
        return None
    before = dict(module._buffers)
    blank = module._buffers[name] = torch.empty_like(module.get_buffer(name), device="cpu")
    try:
        owner._init_weights(module)
        value = module.get_buffer(name)
    finally:
        module._buffers.update(before)
    return None if value.is_meta or (value is blank and blank._version == 0) else value
