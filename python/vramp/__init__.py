"""A drop-in GPU memory manager: an address arena, weights paged on demand and a malloc graph.

Importing this package loads nothing. The first call loads the library, which attaches it to the process.
"""

from ._errors import Error, ErrorCode
from ._graph import MallocGraph
from ._host_buffer import HostBuffer
from ._listener import Drop, Listener, on_drop
from ._model import FileSource, HostSource, Model, Weight, WeightGroup, WeightReader
from ._process import init, sleep, stats, trim, version, wake
from ._pytorch import use_stream_ordered_allocator
from ._region import PageFlags, Region
from ._scratch import ScratchBuffer
from ._stats import Estimate, GraphStats, ModelStats, RegionStats, Stats
from ._transfer import (
    File,
    compare,
    download,
    download_to_descriptor,
    download_to_file,
    read_descriptor,
    release_staging,
    upload,
    upload_from_descriptor,
    write_descriptor,
)
from ._view import DeviceView

__all__ = [
    "DeviceView",
    "Drop",
    "Error",
    "ErrorCode",
    "Estimate",
    "File",
    "FileSource",
    "GraphStats",
    "HostBuffer",
    "HostSource",
    "Listener",
    "MallocGraph",
    "Model",
    "ModelStats",
    "PageFlags",
    "Region",
    "RegionStats",
    "ScratchBuffer",
    "Stats",
    "Weight",
    "WeightGroup",
    "WeightReader",
    "compare",
    "download",
    "download_to_descriptor",
    "download_to_file",
    "init",
    "on_drop",
    "read_descriptor",
    "release_staging",
    "sleep",
    "stats",
    "trim",
    "upload",
    "upload_from_descriptor",
    "use_stream_ordered_allocator",
    "version",
    "wake",
    "write_descriptor",
]
