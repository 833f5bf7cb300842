"""The members of `control.lib`, which custom nodes call as they would a C library's."""

import ctypes
import os
from types import SimpleNamespace
from typing import Any

import vramp
from vramp._library import library

from . import _session, _vbars
from .model_mmap import ModelMMAP


def _number(argument: Any) -> int:
    return int(getattr(argument, "value", argument) or 0)


def members() -> SimpleNamespace:
    """Plain functions, since clients set `argtypes` and `restype` on them."""
    mappings: dict[int, ModelMMAP] = {}
    blocks: dict[int, vramp.ScratchBuffer] = {}

    def vbar_get_residency(devctx: Any, vbar: Any, flags: Any, count: Any) -> None:
        pages = bytes(_vbars.by_address[_number(vbar)].get_residency()[: _number(count)])
        ctypes.memmove(flags, pages, len(pages))

    def model_mmap_allocate(path: Any) -> int | None:
        try:
            mapping = ModelMMAP(os.fsdecode(getattr(path, "value", path)))
        except RuntimeError as error:
            _session.log.error("%s", error)
            return None
        mappings[id(mapping)] = mapping
        return id(mapping)

    def alloc_fn(size: Any, device: Any, stream: Any) -> int | None:
        try:
            block = vramp.ScratchBuffer(_number(size), device=_number(device))
            block.grow(block.capacity)
        except vramp.Error as error:
            _session.log.error("%s", error)
            return None
        blocks[block.base] = block
        return block.base

    def free_fn(address: Any, size: Any, device: Any, stream: Any) -> None:
        blocks.pop(_number(address), None)

    return SimpleNamespace(
        _name=library()._name,
        set_simple_vram_headroom=lambda size: _session.set_simple_headroom(_number(size)),
        get_total_vram_usage=lambda devctx: _session.usage(_session.device_of(devctx)),
        vbars_reset_watermark_limits=lambda devctx: _vbars.reset_limits(_session.device_of(devctx)),
        vbar_get_residency=vbar_get_residency,
        model_mmap_allocate=model_mmap_allocate,
        model_mmap_get=lambda mapping: mappings[_number(mapping)].get(),
        model_mmap_get_file_handle=lambda mapping: mappings[_number(mapping)].get_file_handle(),
        model_mmap_bounce=lambda mapping: mappings[_number(mapping)].bounce(),
        model_mmap_deallocate=lambda mapping: mappings.pop(_number(mapping), None) and None,
        alloc_fn=alloc_fn,
        free_fn=free_fn,
    )
