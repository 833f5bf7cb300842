"""A drop-in GPU memory manager: an address arena, weights paged on demand and a malloc graph.

Importing this package loads nothing. The first call loads the library, which attaches it to the process.
"""

from ._errors import Error, ErrorCode
from ._graph import MallocGraph
from ._model import FileSource, HostSource, Model, Weight, WeightGroup
from ._process import init, stats, trim, version
from ._region import PageFlags, Region
from ._scratch import ScratchBuffer
from ._stats import Estimate, GraphStats, ModelStats, RegionStats, Stats
from ._transfer import File, download, download_to_file, upload
from ._view import DeviceView

__all__ = [
    "DeviceView",
    "Error",
    "ErrorCode",
    "Estimate",
    "File",
    "FileSource",
    "GraphStats",
    "HostSource",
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
    "download",
    "download_to_file",
    "init",
    "stats",
    "trim",
    "upload",
    "version",
]
