"""The simulator's kernels and modules, and what it reports of pages that change under them."""

import ctypes

import cuda_driver as cu
import pytest
from harness import PAGE
from launching import PTX, Kernel, function, library_kernel, words
from private_copy import FRESH

DIGEST_PTX = b".version 6.0 .entry vramp_digest(.param .u64 at, .param .u64 size, .param .u64 key, .param .u64 out) {}"


def remap(gpu, address):
    handle = gpu.cuda.cuMemRetainAllocationHandle(address)
    gpu.cuda.cuMemUnmap(address, PAGE)
    gpu.map(address, handle)
    gpu.cuda.cuMemRelease(handle)


def close_and_reopen(gpu, address):
    for flags in (cu.NO_ACCESS, cu.READ_WRITE):
        gpu.cuda.cuMemSetAccess(address, PAGE, cu.access(flags=flags), 1)


def submit_across(gpu, kind, stream, address):
    """Queues work on the 8 bytes at the address."""
    cuda, other = gpu.cuda, gpu.buffer()
    cuda.write(other, address.to_bytes(8, "little"))
    calls = {
        "memset": (cuda.cuMemsetD8Async, address, 1, 8, stream),
        "copy to": (cuda.cuMemcpyDtoDAsync_v2, address, other, 8, stream),
        "copy from": (cuda.cuMemcpyDtoDAsync_v2, other, address, 8, stream),
        "upload": (cuda.cuMemcpyHtoDAsync_v2, address, bytes(8), 8, stream),
        "write value": (cuda.cuStreamWriteValue32_v2, stream, address + 4, 1, 0),
    }
    arguments = {
        "add": (address, 2, 1),
        "sum": (other, address, 2, 1),
        "add_through": (other, 2, 1),
        "add_masked": (address ^ 0xFF00, 0xFF00, 2, 1),
        "add_described": (address, 2, 1),
    }
    call, *rest = calls.get(kind) or (function(gpu, kind), stream, *arguments[kind])
    call(*rest)


@pytest.mark.parametrize("change", [remap, close_and_reopen])
@pytest.mark.parametrize(
    "kind",
    [
        "memset",
        "copy to",
        "copy from",
        "upload",
        "write value",
        "add",
        "sum",
        "add_through",
        "add_masked",
        "add_described",
    ],
)
def test_changing_a_page_under_queued_work_is_a_violation(cuda, gpu, since, kind, change):
    stream, second = gpu.stream(), gpu.mapped_pages(2) + PAGE
    submit_across(gpu, kind, stream, second - 4)
    change(gpu, second)
    assert (cuda.status.cuStreamSynchronize(stream), since("violations")) == (cu.ILLEGAL_ADDRESS, 1)
    submit_across(gpu, kind, stream, second - 4)
    assert cuda.status.cuStreamSynchronize(stream) == cu.SUCCESS


def test_access_granted_after_the_launch_is_a_violation(cuda, gpu, since):
    address = gpu.reserve(PAGE)
    gpu.map(address, gpu.handle(), flags=cu.READ)
    function(gpu, "add")(0, address, 1, 1)
    cuda.cuMemSetAccess(address, PAGE, cu.access(), 1)
    assert (cuda.status.cuCtxSynchronize(), since("violations")) == (cu.ILLEGAL_ADDRESS, 1)


def test_changes_that_queued_work_cannot_notice_are_allowed(cuda, gpu, since):
    address = gpu.mapped_pages(3) + PAGE
    function(gpu, "add")(0, address, PAGE // 4, 1)
    remap(gpu, address - PAGE)
    remap(gpu, address + PAGE)
    for device in (0, 1):
        cuda.cuMemSetAccess(address, PAGE, cu.access(device), 1)
    assert (cuda.status.cuCtxSynchronize(), since("violations")) == (cu.SUCCESS, 0)


def test_remapping_under_a_launched_graph_is_a_violation(cuda, gpu, since):
    add, stream, address = function(gpu, "add"), gpu.stream(), gpu.mapped_pages()
    with gpu.capturing(stream) as capture:
        add(stream, address, 1, 1)
    cuda.cuGraphLaunch(gpu.instantiate(capture), stream)
    remap(gpu, address)
    assert (cuda.status.cuStreamSynchronize(stream), since("violations")) == (cu.ILLEGAL_ADDRESS, 1)


def test_remapping_under_a_spinning_kernel_is_a_violation(cuda, gpu, since):
    spin, stream, address = function(gpu, "spin"), gpu.stream(), gpu.mapped_pages()
    with gpu.gate() as gate:
        spin(stream, gate.arm(), address, 1, 1)
        cuda.status.cuStreamQuery(stream)
        remap(gpu, address)
    assert (cuda.status.cuStreamSynchronize(stream), since("violations")) == (cu.ILLEGAL_ADDRESS, 1)


@pytest.mark.parametrize(
    ("offset", "count", "code"),
    [(0, 1025, cu.ILLEGAL_ADDRESS), (0, 2**63, cu.ILLEGAL_ADDRESS), (2, 1, cu.MISALIGNED_ADDRESS)],
)
def test_stray_kernel_is_a_violation(cuda, gpu, since, offset, count, code):
    function(gpu, "add")(0, gpu.buffer(4096) + offset, count, 1)
    assert (cuda.status.cuCtxSynchronize(), since("violations")) == (code, 1)


def test_function_outside_its_context_is_a_violation(cuda, gpu, since):
    add = function(gpu, "add")
    gpu.defer(cuda.cuCtxDestroy_v2, cuda.cuCtxCreate_v2(0, 0))
    assert (add.status(0, 0, 0, 0), since("violations")) == (cu.INVALID_HANDLE, 1)


def test_unloaded_function_is_a_violation_until_its_handle_is_reused(cuda, gpu, since):
    module = cuda.cuModuleLoadData(PTX)
    add = Kernel(cuda, cuda.cuModuleGetFunction(module, b"add"))
    cuda.cuModuleUnload(module)
    assert (add.status(0, 0, 0, 0), since("violations")) == (cu.INVALID_HANDLE, 1)
    assert function(gpu, "sum").handle == add.handle


def test_modules_go_with_their_context_and_libraries_stay(cuda, sim, gpu):
    before, context = sim["modules"], cuda.cuCtxCreate_v2(0, 0)
    function(gpu, "add")
    library_kernel(gpu, "add")
    assert sim["modules"] == before + 2
    cuda.cuCtxDestroy_v2(context)
    assert sim["modules"] == before + 1


def test_global_is_not_charged_and_goes_with_its_module(cuda, sim, gpu):
    used, module = sim["used_bytes:0"], cuda.cuModuleLoadData(PTX)
    scratch, _ = cuda.cuModuleGetGlobal_v2(module, b"scratch")
    assert (sim["used_bytes:0"], cuda.status.cuMemFree_v2(scratch)) == (used, cu.INVALID_VALUE)
    cuda.cuModuleUnload(module)
    assert cuda.status.cuMemGetAddressRange_v2(scratch) == cu.NOT_FOUND


@pytest.mark.parametrize("load", [function, library_kernel])
def test_loading_waits_for_the_context(gpu, load):
    with gpu.blocked(gpu.stream()) as gate:
        gate.open_soon()
        load(gpu, "add")
        assert gate.is_open


def test_loading_and_launching_can_need_free_memory(cuda, sim, gpu):
    add, sim["module_bytes"] = function(gpu, "add"), cuda.cuMemGetInfo_v2()[0]
    assert add.status(0, 0, 0, 0) == cu.SUCCESS
    gpu.handle()
    assert add.status(0, 0, 0, 0) == cuda.status.cuModuleLoadData(PTX) == cu.OUT_OF_MEMORY
    assert cuda.status.cuLibraryLoadData(PTX, None, None, 0, None, None, 0) == cu.OUT_OF_MEMORY


def test_unknown_kernel_loads_and_cannot_be_launched(gpu):
    ptx = b""".version 6.0 // .entry other(
        .entry other(.param .u8 a, /* , */ .param .u64 .ptr .global .align 16 b,.param .align 16 .b32 c[3]) {}"""
    other = function(gpu, "other", ptx)
    assert (other.parameters, other.status(0, 1, 2, 3)) == ([(0, 1), (8, 8), (16, 12)], cu.NOT_SUPPORTED)


@pytest.mark.parametrize(
    ("image", "code"),
    [
        (b"\x7fELF", cu.INVALID_IMAGE),
        (b".version 6.0 .entry a(.param .u64 b", cu.INVALID_PTX),
        (b".version 6.0 .entry a(.param b)", cu.INVALID_PTX),
        (b".version 6.0 .global .align 3 .b8 a[4];", cu.INVALID_PTX),
        (b".version 6.0 .global .u32 a = 1;", cu.NOT_SUPPORTED),
        (b".version 6.0 .global .b8 a[8]; .global .b8 b[1000000000000000];", cu.OUT_OF_MEMORY),
    ],
)
def test_bad_image_is_refused(cuda, gpu, image, code):
    assert cuda.status.cuModuleLoadData(image) == code


@pytest.fixture
def digest(cuda, gpu):
    kernel, keys = function(gpu, "vramp_digest", DIGEST_PTX), gpu.buffer()

    def run(address, size, key=bytes(32), times=1):
        out = gpu.buffer()
        cuda.write(keys, key)
        for _ in range(times):
            kernel(0, address, size, keys, out)
        return words(cuda, out, 4, "Q")

    return run


@pytest.mark.parametrize(("offset", "size"), [(0, 2 * PAGE), (4099, PAGE + 45)])
def test_digest_depends_on_the_bytes_and_not_on_where_they_are(cuda, gpu, digest, offset, size):
    sparse, copy = gpu.mapped_pages(2) + offset, cuda.cuMemAlloc_v2(size)
    cuda.write(sparse + PAGE // 2, b"written")
    cuda.cuMemcpyDtoD_v2(copy, sparse, size)
    assert digest(sparse, size) == digest(copy, size)


def test_any_change_alters_every_word_of_the_digest(cuda, gpu, digest):
    address, size = gpu.mapped_pages(), PAGE - 3
    digests = [digest(address, size), digest(address, size - 1), digest(address, size, key=bytes(31) + b"\1")]
    for offset in (0, 8, 32, PAGE // 2, size - 1):
        cuda.write(address + offset, b"\xa4")
        digests.append(digest(address, size))
        cuda.write(address + offset, FRESH)
    assert len({word for one in digests for word in one}) == 4 * len(digests)


def test_digest_adds_to_its_output(gpu, digest):
    address = gpu.buffer()
    assert digest(address, 64, times=2) == [2 * word % 2**64 for word in digest(address, 64)]


def test_only_kernels_on_host_pages_take_modelled_time(cuda, sim, gpu, digest):
    add, total, out, host = function(gpu, "add"), function(gpu, "sum"), gpu.buffer(), gpu.mapped_pages() + PAGE
    gpu.map(host, gpu.handle(location=cu.ON_HOST))
    sim["link_picoseconds_per_byte"] = 1000

    def cost(work, *arguments):
        start, end, before = cuda.cuEventCreate(0), cuda.cuEventCreate(0), sim["kernel_host_bytes"]
        cuda.cuEventRecord(start, 0)
        work(*arguments)
        cuda.cuEventRecord(end, 0)
        cuda.cuEventSynchronize(end)
        return round(cuda.cuEventElapsedTime(start, end) * 1e6), sim["kernel_host_bytes"] - before

    assert cost(add, 0, host - 400, 300, 1) == (800, 800)
    assert cost(total, 0, out, host + 400, 100, 5) == (2000, 2000)
    assert cost(digest, host, 600) == (600, 0)
    assert cost(add, 0, host - 400, 100, 1) == (0, 0)
    assert cost(cuda.cuMemcpyDtoD_v2, host, host - PAGE, PAGE) == (0, 0)


@pytest.mark.parametrize(("name", "flags"), [("cuSimFillAsync", 0), ("cuSimFillAsync_ptsz", 2)])
def test_made_up_call_fills_words(cuda, gpu, name, flags):
    data = gpu.buffer()
    getattr(cuda, name)(data, 7, 2, 0)
    assert words(cuda, data, 3) == [7, 7, 0]
    exported = ctypes.cast(cuda.library[name], ctypes.c_void_p).value
    assert cuda.cuGetProcAddress(b"cuSimFillAsync", 13000, flags) == exported


def test_no_two_exports_share_an_address(cuda):
    names = [name + suffix for name in cu.SIGNATURES for suffix in ("", "_ptsz", "_ptds")]
    exports = [cuda.library[name] for name in names if hasattr(cuda.library, name)]
    assert len({ctypes.cast(export, ctypes.c_void_p).value for export in exports}) == len(exports) > len(cu.SIGNATURES)
