"""Gives a model what `from_pretrained` would from the files of `weights=`, or refuses. It renames nothing itself."""

from __future__ import annotations

import copy
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .. import Error
from .._arguments import invalid
from ._checkpoint import Entry, bad_file, read_entries
from ._errors import listed, unsupported
from ._members import Member

Location = str | os.PathLike[str]
WAY_THAT_WORKS = "load the model with `from_pretrained`, and call `offload` without `weights=`"


def find_entries(
    model: nn.Module, members: list[Member], weights: Location, rename: Callable[[str], str | None]
) -> None:
    entries, missing = read_entries(weights), []
    # Old files hold buffers that models now compute, and `load_state_dict` would not take those either.
    for member in (member for member in members if member.saved or member.tensor.is_meta):
        keys = [key for key in map(rename, member.names) if key is not None]
        found = [entries[key] for key in dict.fromkeys(keys) if key in entries]
        for entry in found:
            _check_entry(entry, member)
        if differing := [entry.key for entry in found[1:] if not found[0].has_same_values(entry)]:
            tied = listed([found[0].key, *differing])
            raise invalid(f"{tied} are tied in the model, but differ in {os.fspath(weights)}; {WAY_THAT_WORKS}")
        member.entry = next(iter(found), None)
        if not keys and member.tensor.is_meta:
            raise invalid(f"`{member.names[0]}` is on the meta device, so it has no value to keep; add it afterwards")
        if keys and not found:
            missing.append(member)
    if missing:
        used = {member.entry.key for member in members if member.entry}
        raise _lacking(missing, [key for key in entries if key not in used], weights)
    _check_precision(model, members)


def _lacking(missing: list[Member], unused: list[str], weights: Location) -> Error:
    lack = f"{os.fspath(weights)} lacks {listed([member.names[0] for member in missing])}"
    if not any(member.saved for member in missing):
        return invalid(f"{lack}; build the model under `vramp.torch.meta_parameters()`, which leaves buffers real")
    others = f", and has {listed(unused)} to spare" if unused else ""
    return invalid(f"{lack}{others}; {WAY_THAT_WORKS}; or tie what is tied, and pass `rename=` for the rest")


def _check_entry(entry: Entry, member: Member) -> None:
    name, tensor, where = member.names[0], member.tensor, f"`{entry.key}` in {entry.shard.path}"
    stored = entry.dtype
    if entry.shape != tensor.shape:
        raise invalid(f"`{name}` has the shape {tuple(tensor.shape)}, but {where} has {entry.shape}")
    # Integers and floats of 8 bits or fewer mean nothing without their scales.
    convertible = all(dtype.is_floating_point and dtype.itemsize > 1 for dtype in (stored, tensor.dtype))
    if stored != tensor.dtype and not convertible:
        raise unsupported(f"`{name}` is {tensor.dtype}, but {where} is {stored}, which cannot be converted")


def _check_precision(model: nn.Module, members: list[Member]) -> None:
    """transformers and diffusers name weights that `from_pretrained` keeps in float32, and `from_config` does not."""
    kept: dict[torch.dtype, set[str]] = {torch.float16: set(), torch.bfloat16: set()}
    for module in model.modules():
        named = getattr(module, "_keep_in_fp32_modules", None) or ()
        # transformers has this second list, and applies only that one to bfloat16.
        strict = getattr(module, "_keep_in_fp32_modules_strict", named) or ()
        kept[torch.float16].update(named, strict)
        kept[torch.bfloat16].update(strict)
    patterns = {dtype: "|".join(name.replace("*", ".*") for name in names) for dtype, names in kept.items() if names}
    halved = [member for member in members if member.entry and member.tensor.dtype in patterns]
    rounded = [member.names[0] for member in halved if re.search(patterns[member.tensor.dtype], member.names[0])]
    if rounded:
        raise invalid(f"the model needs {listed(rounded)} in float32; {WAY_THAT_WORKS}, or call `float()` on those")


def generation_settings(model: nn.Module, weights: Location) -> Any:
    """What a transformers model's `generation_config` should be, or `None` to leave it. The user's changes win."""
    present: Any = getattr(model, "generation_config", None)
    if not getattr(present, "_from_model_config", False):
        return None
    folder, kind = Path(weights) if os.path.isdir(weights) else Path(weights).parent, type(present)
    # Older checkpoints have these settings among the model's.
    path = next(filter(Path.is_file, (folder / "generation_config.json", folder / "config.json")), None)
    if path is None:
        return None
    origin = {"_from_model_config": True} if path.stem == "config" else {}
    try:
        saved = kind.from_pretrained(folder, config_file_name=path.name, **origin)
    except (OSError, ValueError, TypeError) as error:
        raise bad_file(path, error) from error
    default = vars(kind.from_model_config(model.config))
    for name, value in vars(present).items():
        if not name.startswith("_") and value != default.get(name):
            setattr(saved, name, copy.deepcopy(value))
    return saved
