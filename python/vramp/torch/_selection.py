"""Decides which of a model's tensors stream, and where each one's values are. It changes nothing."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass

from torch import nn

from .._arguments import Size, byte_count, invalid
from ._matching import find_entries
from ._members import Member, check_member, check_modules, members_of
from ._pieces import has_pieces


@dataclass
class Options:
    weights: str | os.PathLike[str] | None
    rename: Callable[[str], str | None] | None
    keep: Collection[str]
    smallest_streamed: Size

    def __post_init__(self) -> None:
        for name, is_right, kind in (
            ("weights", isinstance(self.weights, str | os.PathLike | None), "a path"),
            ("rename", self.rename is None or callable(self.rename), "a function"),
            ("keep", isinstance(self.keep, Collection), "a list of names"),
        ):
            if not is_right:
                raise TypeError(f"`{name}` must be {kind}, not {type(getattr(self, name)).__name__}")
        if self.weights is not None:
            self.weights = os.path.expanduser(self.weights)


def select(model: nn.Module, options: Options) -> list[Member]:
    check_modules(model)
    members = members_of(model, byte_count(options.smallest_streamed, "smallest_streamed"))
    for member in members:
        check_member(member, has_files=options.weights is not None)
    _keep_named(members, options.keep)
    _keep_adapters(members)
    if options.weights is not None:
        find_entries(model, members, options.weights, options.rename or str)
    return members


def _keep_named(members: list[Member], keep: Collection[str]) -> None:
    for kept in [keep] if isinstance(keep, str) else keep:
        named = [member for member in members if any(f"{name}.".startswith(f"{kept}.") for name in member.names)]
        if not named:
            raise invalid(f"`keep` names `{kept}`, which is neither a parameter nor a submodule that has one")
        for member in named:
            member.why_kept = member.why_kept or "named in `keep`"


def _keep_adapters(members: list[Member]) -> None:
    # Every parameter of a new model requires a gradient, so that says something only where most are frozen.
    # Quantised ones always are.
    plain = [member for member in members if not has_pieces(member.tensor) and member.tensor.is_floating_point()]
    trainable = [member for member in plain if member.streamed_bytes and member.tensor.requires_grad]
    if 2 * streamed_bytes(trainable) < streamed_bytes(plain):
        for member in trainable:
            member.why_kept = "trainable, in a model that is mostly frozen"


def streamed_bytes(members: list[Member]) -> int:
    return sum(member.streamed_bytes for member in members)
