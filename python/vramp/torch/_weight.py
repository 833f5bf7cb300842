"""One streamed parameter: its source on the host, and its addresses on the GPU."""

from __future__ import annotations

import torch
from torch import nn

from .. import Error, FileSource, HostSource, Model
from ._backend import Backend
from ._checkpoint import Entry
from ._errors import explained


def view_of(storage: torch.UntypedStorage, like: torch.Tensor, offset: int = 0) -> torch.Tensor:
    """`storage`, seen with the type, shape and strides of `like`."""
    return torch.empty(0, dtype=like.dtype, device=storage.device).set_(storage, offset, like.shape, like.stride())


def source_of(values: torch.Tensor | Entry) -> HostSource | FileSource:
    if isinstance(values, Entry):
        return FileSource(values.shard.path, values.offset)
    # The storage, since a tensor can be given another.
    return HostSource(values.data_ptr(), owner=values.untyped_storage())


class StreamedWeight:
    def __init__(self, name: str, values: torch.Tensor | Entry, store: Model, backend: Backend) -> None:
        self.name = name
        self.stream = backend.stream
        self.writes = 0
        self._store = store
        # Set for as long as the values on the host are a mapping of the file.
        self._entry = values if isinstance(values, Entry) else None
        self._host: torch.Tensor | None = None
        self._host_version = 0
        if isinstance(values, Entry):
            layout = torch.empty(values.shape, dtype=values.dtype, device="meta")
        else:
            layout = values
            self._watch(values)
        self.declared = store.declare(layout.nbytes, source_of(values))
        # The store has opened the file anew, and the offset is from an earlier look at it.
        self._check_file()
        self._group = store.group(self.declared)
        self.release = self._group.release
        self.storage = backend.storage(self.declared)
        # Unguarded, for the fast paths. It has a storage object to itself, whose use count gives away any view of it.
        self.bare = nn.Parameter(view_of(backend.storage(self.declared), layout), requires_grad=False)

    def acquire(self, stream: int) -> None:
        self.follow_host_writes()
        try:
            self._group.acquire(stream)
        except Error as error:
            raise explained(error, f"`{self.name}`") from error.__cause__

    def follow_host_writes(self) -> None:
        """The source may have been written through a state dict, or through the parameter that was replaced."""
        if self._host is not None and self._host._version != self._host_version:
            host = self.host()
            # The store reads a host source unchecked, which in a mapping could be a bus error.
            self._take_source(host if self._entry is None else host.clone())
            self._watch(host)

    def host(self) -> torch.Tensor:
        """The present values on the CPU, with no copy."""
        self._check_file()
        if self._host is None:
            assert self._entry is not None
            with torch.inference_mode(False):
                self._watch(self._entry.map())
        assert self._host is not None
        return self._host

    def write(self, storage: torch.UntypedStorage) -> None:
        """Makes a host copy of these bytes the source. The file or tensor that was the source is left alone."""
        with torch.inference_mode(False):
            host = view_of(storage, self.bare).to("cpu", copy=True)
        self._take_source(host)
        self._watch(host)
        self._entry = None

    def _check_file(self) -> None:
        if self._entry is not None:
            self._entry.shard.check_unchanged()

    def _take_source(self, host: torch.Tensor) -> None:
        self.declared = self._store.redeclare(self.declared, host.nbytes, source_of(host))
        self.writes += 1

    def _watch(self, host: torch.Tensor) -> None:
        # An inference tensor counts no versions, but another view of its bytes does.
        self._host = view_of(host.untyped_storage(), host, host.storage_offset()) if host.is_inference() else host
        self._host_version = self._host._version
