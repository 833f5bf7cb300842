"""Transfers with files that the program has open: the bytes are in order at their offset, or nothing is written."""

import bz2
import contextlib
import gzip
import io
import lzma
import os
import random
import shutil
import socket
import tempfile
import threading
from types import SimpleNamespace

import pytest
from support import MIB, WINDOWS, python, raises, run, simulated

import vramp

HEADER = b"header.."
DATA = random.Random(1).randbytes(40 * MIB)
on_linux = pytest.mark.skipif(WINDOWS, reason="Windows has no such thing")


@pytest.fixture
def address(cuda):
    address = cuda.cuMemAlloc_v2(len(DATA))
    vramp.upload(address, DATA)
    yield address
    cuda.cuMemFree_v2(address)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "dump").write_bytes(HEADER)
    return tmp_path / "dump"


@pytest.fixture(params=["host", "device"])
def write(request, address):
    """Writes the start of DATA."""
    if request.param == "host":
        return lambda file, size, offset=0: vramp.write_descriptor(file, DATA[:size], offset=offset)
    return lambda file, size, offset=0: vramp.download_to_descriptor(file, address, size, offset=offset)


@pytest.fixture(params=["host", "device"])
def read(request, cuda):
    def read(file, size, offset=0):
        into = bytearray(size)
        if request.param == "host":
            vramp.read_descriptor(file, into, offset=offset)
        else:
            vramp.upload_from_descriptor(file, address, size, offset=offset)
            vramp.download(into, address)
        return into

    address = cuda.cuMemAlloc_v2(len(DATA))
    yield read
    cuda.cuMemFree_v2(address)


@contextlib.contextmanager
def appending(path):
    """Python's own "ab" is not known to the system on Windows."""
    if WINDOWS:
        import _winapi

        append_data, read_attributes, share_all = 0x4, 0x80, 0x7
        handle = _winapi.CreateFile(str(path), append_data | read_attributes, share_all, 0, _winapi.OPEN_EXISTING, 0, 0)
        yield handle
        _winapi.CloseHandle(handle)
    else:
        with path.open("ab") as file:
            yield file


def test_a_file_open_for_appending_is_written_in_order_at_its_end(write, path):
    with appending(path) as file:
        write(file, len(DATA), len(HEADER))
        write(file, 5, len(HEADER) + len(DATA))
    assert path.read_bytes() == HEADER + DATA + DATA[:5]


@pytest.mark.parametrize("offset", [0, len(HEADER) - 1, len(HEADER) + 1])
def test_a_file_open_for_appending_is_refused_at_any_other_offset(write, path, offset):
    with appending(path) as file, raises("FILE", "dump.* open for appending, so the offset must be its end, 8"):
        write(file, len(DATA), offset)
    assert path.read_bytes() == HEADER


def test_a_file_is_refused_in_the_direction_that_it_is_not_open_for(read, write, path):
    with path.open("rb") as file, raises("FILE", "not open for writing"):
        write(file, 1)
    with path.open("ab") as file, raises("FILE", "not open for reading"):
        read(file, 1)
    assert path.read_bytes() == HEADER


def test_a_pipe_is_refused_and_left_alone(read, write):
    out, into = os.pipe()
    with open(out, "rb") as reader:
        with open(into, "wb", buffering=0) as writer:
            writer.write(HEADER)
            for call, file in ((read, reader), (write, writer)):
                with raises("FILE", "not a regular file"):
                    call(file, 1)
        assert reader.read() == HEADER


@on_linux
def test_sockets_devices_and_folders_are_refused(read, write, tmp_path):
    (left, right), folder = socket.socketpair(), os.open(tmp_path, os.O_RDONLY)
    with left, right, open(os.devnull, "r+b") as device:
        for file in (left, device, folder):
            for call in (read, write):
                with raises("FILE", "not a regular file"):
                    call(file, 1)
    os.close(folder)


@on_linux
def test_direct_transfers_take_any_memory_but_only_whole_sectors(read, write, path):
    try:
        file = io.FileIO(os.open(path, os.O_RDWR | os.O_DIRECT), "r+")
    except OSError:
        pytest.skip("this file system has no O_DIRECT")
    with file:
        for size, offset in ((len(DATA) - 1, 0), (len(DATA), 1)):
            for call in (read, write):
                with raises("FILE", "O_DIRECT, so the offset and the size must be multiples of"):
                    call(file, size, offset)
        assert path.read_bytes() == HEADER
        write(file, len(DATA), 4096)
        assert read(file, len(DATA), 4096) == DATA


@on_linux
def test_a_write_past_the_limit_on_a_files_size_changes_nothing(write, address, path):
    import resource

    # The simulator's memory is a file too, so the limit must be far above that.
    limits, offset = resource.getrlimit(resource.RLIMIT_FSIZE), 1 << 40
    resource.setrlimit(resource.RLIMIT_FSIZE, (offset + len(DATA) // 2, limits[1]))
    try:
        with path.open("r+b") as file, raises("FILE", "File too large"):
            write(file, len(DATA), offset)
        with raises("FILE", "File too large"):
            vramp.download_to_file(path, address, len(DATA), offset=offset)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.stat().st_size == len(HEADER)


@on_linux
def test_a_write_that_the_disk_has_no_room_for_changes_nothing(tmp_path):
    in_own_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", 'mount -t tmpfs -o size=8m none "$0" && "$@"']
    if not shutil.which("unshare") or run(*in_own_disk, tmp_path, "true").returncode:
        pytest.skip("a small file system cannot be mounted here")
    source = f"""
        import os, simulated, vramp
        from support import MIB, raises
        os.chdir({str(tmp_path)!r})
        address = simulated.start().cuMemAlloc_v2(9 * MIB)
        with open("dump", "w+b") as file:
            file.write(b"header")
            for length in (6, 9 * MIB):  # The second has a hole, which needs room too.
                file.truncate(length)
                for write in (
                    lambda: vramp.write_descriptor(file, bytes(9 * MIB)),
                    lambda: vramp.download_to_descriptor(file, address, 9 * MIB),
                    lambda: vramp.download_to_file("dump", address, 9 * MIB),
                ):
                    with raises("FILE", "No space left"):
                        write()
                    assert os.pread(file.fileno(), 10 * MIB, 0) == b"header".ljust(length, bytes(1))
            vramp.download_to_descriptor(file, address, 7 * MIB)
    """
    result = run(*in_own_disk, tmp_path, *simulated(), *python(source))
    assert result.returncode == 0, result.stderr


def test_a_size_past_the_device_memory_changes_nothing(path):
    # In a process of its own, since the simulator counts the copy as a violation.
    source = f"""
        import simulated, vramp
        vramp.download_to_file({str(path)!r}, simulated.start().cuMemAlloc_v2(8 << 20), 16 << 20)
    """
    assert "(DRIVER)" in run(*simulated(), *python(source)).stderr
    assert path.read_bytes() == HEADER


@on_linux
def test_the_programs_lock_on_the_file_stays(read, write, path):
    import fcntl

    take = f"import fcntl; fcntl.lockf(open({str(path)!r}, 'r+b'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    with path.open("r+b") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        write(file, 1), read(file, 1)
        assert "BlockingIOError" in run(*python(take)).stderr


@pytest.mark.parametrize("opener", [tempfile.TemporaryFile, tempfile.NamedTemporaryFile, tempfile.SpooledTemporaryFile])
def test_a_buffered_file_and_vramp_see_the_same_bytes(read, write, opener):
    with opener() as file:
        file.write(b"unflushed")
        assert read(file, 9) == b"unflushed"
        file.write(b"unflushed")
        write(file, 4, 10)
        assert file.tell() == 18

        file.seek(0)
        assert file.read(2) == b"un"
        write(file, 4, 2)
        assert file.read() == DATA[:4] + b"hedu" + DATA[:4] + b"shed"


class Inverting(io.FileIO):
    def write(self, data):
        return super().write(bytes(255 - byte for byte in data))


@pytest.mark.parametrize(
    "opener",
    [
        gzip.open,
        bz2.open,
        lzma.open,
        lambda path: open(path, "r+", encoding="utf-16"),  # noqa: SIM115
        lambda path: io.BufferedReader(gzip.open(path)),  # noqa: SIM115
        lambda path: io.BufferedRandom(Inverting(path, "r+")),
    ],
    ids=["gzip", "bz2", "lzma", "text", "buffered gzip", "subclass"],
)
def test_a_file_whose_content_is_not_the_bytes_on_disk_is_refused(read, write, path, opener):
    with opener(path) as file:
        for call in (read, write):
            with raises("FILE", "not a plain binary file"):
                call(file, 1)
        assert read(SimpleNamespace(fileno=file.fileno), len(HEADER)) == HEADER


def test_threads_may_fill_parts_of_one_file(write, path):
    part = 5 * MIB + 1
    with path.open("r+b") as file:
        threads = [threading.Thread(target=write, args=(file, part, number * part)) for number in range(4)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert path.read_bytes() == 4 * DATA[:part]
