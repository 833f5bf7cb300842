"""Host buffers, device buffers and files."""

import ctypes
import random as randomness
import tempfile
import zlib

from comfy_aimdo import host_buffer, storage
from comfy_aimdo.host_buffer import HostBuffer
from comfy_aimdo.model_mmap import ModelMMAP
from comfy_aimdo.vram_buffer import VRAMBuffer

from .client import MIB, ask, cuda, new_stream, note, outcome, stamp, stamp_of

CONTENT = randomness.Random(0).randbytes(9 * MIB)


def on_device(address, size):
    cuda.cuCtxSynchronize()
    return zlib.crc32(cuda.read(address, size))


def play(random):
    stream, device = new_stream().cuda_stream, cuda.cuMemAlloc_v2(len(CONTENT))
    buffer, parts = HostBuffer(0, random.choice([0, 8 * MIB]), 64 * MIB), []
    with tempfile.TemporaryFile() as file, tempfile.TemporaryFile() as output:
        file.write(CONTENT)
        file.seek(123)
        for _ in range(25):
            size = random.choice([4096, 4096 * random.randint(1, 1200)])
            start = random.randrange(len(CONTENT) - size)
            if parts and (buffer.size > 48 * MIB or random.random() < 0.3):
                offset, is_registered = parts.pop()
                ask("truncate", buffer.truncate, offset, is_registered)
                note("size", (buffer.size, bool(buffer.get_raw_address())))
                continue
            parts.append((buffer.size, random.random() < 0.7))
            address = buffer.extend(size, register=parts[-1][1])
            note("extend", (address - buffer.get_raw_address(), buffer.size))
            source = random.choice([file, file.fileno()])
            buffer.read_file_slice(source, start, size, parts[-1][0], stream, device, 0)
            note("read", (zlib.crc32(ctypes.string_at(address, size)), on_device(device, size)))
            host_buffer.read_file_to_device(source, start + 1, size - 1, random.choice([0, stream]), device, 0)
            note("uploaded", on_device(device, size))
            host_buffer.write_device_to_file(output, 5, size, stream, device, 0)
            host_buffer.write_host_to_file(output.fileno(), size, 100, address)
            if random.random() < 0.2:
                host_buffer.cleanup_file_reader()
        note("positions and output", (file.tell(), output.tell(), zlib.crc32(output.read())))
    while parts:
        buffer.truncate(*parts.pop())
    cuda.cuMemFree_v2(device)


def host_limits():
    empty, buffer = HostBuffer(0, 0, 0), HostBuffer(0, 0, 64 * MIB)
    note("empty", (empty.size, empty.get_raw_address(), outcome(empty.extend, MIB), outcome(empty.truncate, 0)))
    first = buffer.extend(MIB)
    note("reallocated", (buffer.extend(2 * MIB, reallocate=True) - buffer.get_raw_address(), buffer.size, bool(first)))
    note("too large", (outcome(buffer.extend, 128 * MIB), buffer.size))
    ask("truncate", buffer.truncate, 2 * MIB)
    ask("unregister", buffer.unregister, 0)
    ask("register", buffer.register, MIB, 2 * MIB)
    ask("register", buffer.register, 0, MIB)
    ask("unregister", buffer.unregister, 8 * MIB)
    ask("truncate", buffer.truncate, 0)
    note("grown from the start", HostBuffer(MIB).size)


def files():
    device, buffer = cuda.cuMemAlloc_v2(MIB), HostBuffer(MIB)
    with tempfile.NamedTemporaryFile() as file:
        note("no file, and an empty one", [outcome(ModelMMAP, path) for path in (file.name + ".absent", file.name)])
        file.write(CONTENT[:1000])
        file.flush()
        mapping = ModelMMAP(file.name.encode())
        note("mapped", [mapping.bounce(), ctypes.string_at(mapping.get(), 1000) == CONTENT[:1000], len({mapping})])
        note("fast disk", storage.fast_disk(file.name))
        for size in (0, 1000, 1001):
            handle = mapping.get_file_handle()
            reads = outcome(buffer.read_file_slice, handle, 0, size)
            note(f"{size} bytes", (reads, outcome(host_buffer.read_file_to_device, handle, 0, size, 0, device, 0)))
        with open(file.name, "rb") as read_only:
            note("writing", outcome(host_buffer.write_device_to_file, read_only, 0, 10, 0, device, 0))
            note("writing", outcome(host_buffer.write_host_to_file, read_only, 0, 10, buffer.get_raw_address()))
    cuda.cuMemFree_v2(device)


def device_buffers():
    buffer = VRAMBuffer(128 * MIB, 0)
    note("new", (buffer.size(), buffer.max_size, buffer.device))
    stamp(*buffer.get(100)[1:], 9)
    for size, offset in ((16 * MIB, 0), (MIB, 16 * MIB), (5, 5), (100 * MIB, 0)):
        owner, address, length = buffer.get(size, offset)
        note("get", (owner is buffer, address - buffer.base_addr, length, buffer.size()))
    note("kept, and too large", (stamp_of(buffer.base_addr, 100), outcome(buffer.get, 128 * MIB, 1)))


FIXED = (host_limits, files, device_buffers)
