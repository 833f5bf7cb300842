"""`comfy_aimdo`'s VBARs and buffers, where they go beyond the scripts that are compared with the original."""

import ctypes
import gc
import logging
import random
import threading
import time

import pytest
from comfy_aimdo import host_buffer, model_vbar
from comfy_aimdo.host_buffer import HostBuffer
from comfy_aimdo.model_vbar import ModelVBAR, vbar_fault, vbar_signature_compare, vbar_unpin
from comfy_aimdo.vram_buffer import VRAMBuffer
from support import GIB, MIB, WINDOWS

import vramp

PAGE = 32 * MIB


def test_a_signature_changes_exactly_when_contents_are_lost_and_pinned_pages_stay(control, cuda):
    vramp.init(max_vram=4 * PAGE)
    vbar = ModelVBAR(3 * PAGE, 0)
    weights = [vbar.alloc(PAGE) for _ in range(3)]
    signatures = list(map(vbar_fault, weights))
    cuda.cuMemsetD8_v2(weights[2][1], 9, PAGE)
    vbar_unpin(weights[0]), vbar_unpin(weights[1])
    cuda.cuMemFree_v2(cuda.cuMemAlloc_v2(2 * PAGE))
    vbar.prioritize()
    assert [vbar_signature_compare(vbar_fault(each), old) for each, old in zip(weights, signatures)] == [1, 0, 1]
    assert cuda.read(weights[2][1], 4) == b"\x09" * 4


def test_a_first_pass_does_not_load_a_weight_that_the_lower_ones_would_evict(control):
    vramp.init(max_vram=4 * PAGE)
    vbar = ModelVBAR(6 * PAGE, 0)
    weights = [vbar.alloc(PAGE) for _ in range(6)]
    vbar.prioritize()
    assert vbar_fault(weights[5]) is None
    assert vbar_fault(weights[0]) is not None and vbar.loaded_size() == PAGE


def test_a_page_out_callback_that_cannot_be_called_is_refused(control):
    with pytest.raises(TypeError, match="`pageout_callback` must be callable"):
        ModelVBAR(PAGE, 0, pageout_callback="save")


def test_a_stray_unpin_is_harmless(control):
    vbar = ModelVBAR(2 * PAGE, 0)
    first, second, empty = vbar.alloc(PAGE), vbar.alloc(PAGE), vbar.alloc(0)
    vbar_fault(first)
    for stray in (second, empty, None, (vbar, 0, 1 << 20)):
        vbar_unpin(stray)
    assert vbar.get_residency() == [3, 0] and vbar_signature_compare(vbar_fault(empty), vbar_fault(empty))
    vbar.close()
    vbar_unpin(first)
    assert (vbar.loaded_size(), vbar.free_memory(PAGE), vbar.get_residency()) == (0, 0, [0, 0])


@pytest.mark.parametrize("seed", range(4))
def test_a_page_is_pinned_while_its_count_is_above_zero_however_the_ranges_overlap(control, seed):
    choose, vbar, counts = random.Random(seed), ModelVBAR(6 * PAGE, 0), [0] * 6
    for _ in range(300):
        first, step = choose.randrange(6), choose.choice([1, -1, -1])
        pages = range(first, choose.randint(first + 1, 6))
        (vbar.fault if step > 0 else vbar.unpin)(vbar.base_addr + first * PAGE, len(pages) * PAGE)
        for page in pages:
            counts[page] = max(counts[page] + step, 0)
        pinned = [state == 3 for state in vbar.get_residency()]
        assert all(is_pinned for is_pinned, count in zip(pinned, counts) if count) and any(pinned) == any(counts)


def test_a_raising_callback_loses_no_data_and_fails_each_kind_of_caller(control, cuda, caplog):
    vramp.init(max_vram=2 * PAGE)
    saved, failing = [], [True]

    def save(offset, length):
        if failing:
            raise OSError("the disk is full")
        saved.append(cuda.read(vbar.base_addr + offset, 1))

    vbar, other = ModelVBAR(2 * PAGE, 0, pageout_callback=save), ModelVBAR(PAGE, 0)
    weight = vbar.alloc(2 * PAGE)
    signature = vbar_fault(weight)
    cuda.cuMemsetD8_v2(vbar.base_addr, 7, 2 * PAGE)
    vbar_unpin(weight)
    for call in (lambda: vbar_fault(other.alloc(PAGE)), lambda: VRAMBuffer(GIB, 0).get(MIB)):
        with pytest.raises(RuntimeError, match="page-out callback") as caught:
            call()
        assert isinstance(caught.value.__cause__, OSError)
    address = ctypes.c_uint64(1)
    assert (
        ctypes.CDLL(cuda.library._name).cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(MIB)),
        address.value,
    ) == (
        999,
        0,
    )
    assert "the disk is full" in caplog.text and vbar.get_residency() == [1, 1]
    assert vbar_signature_compare(vbar_fault(weight), signature)
    vbar_unpin(weight)
    failing.clear()
    cuda.cuMemFree_v2(cuda.cuMemAlloc_v2(MIB))
    assert saved == [b"\x07"]
    vbar.close()


def test_other_threads_run_and_read_statistics_while_a_call_waits(control, cuda, stream):
    vbar, gate = ModelVBAR(PAGE, 0), cuda.cuMemHostAlloc(4, 0)
    weight, flag = vbar.alloc(PAGE), ctypes.c_uint32.from_address(gate)
    flag.value = 0
    vbar_fault(weight)
    cuda.cuStreamWaitValue32_v2(stream, gate, 1, 0)
    vbar_unpin(weight)
    freed = []
    waiting = threading.Thread(target=lambda: freed.append(vbar.free_memory(1e32)))
    waiting.start()
    while model_vbar.vbars_analyze(0):
        assert control.get_total_vram_usage() <= PAGE
    assert waiting.is_alive()
    flag.value = 1
    waiting.join()
    assert freed == [PAGE]
    cuda.cuMemFreeHost(gate)


def test_errors_keep_their_types_and_gain_the_cause(control):
    with pytest.raises(MemoryError, match="over the limit"):
        ModelVBAR(1 << 62, 0)
    with pytest.raises(RuntimeError, match="device 5 has not been initialised"):
        ModelVBAR(PAGE, 5)
    vramp.init(max_vram=PAGE)
    with pytest.raises(RuntimeError, match=r"(?s)64 MiB.*holds"):
        VRAMBuffer(GIB, 0).get(2 * PAGE)


def test_headroom_evicts_on_its_own_device_and_never_refuses(control, cuda):
    control.deinit()
    assert control.init(simple_vram_headroom=GIB) and control.init_devices([(0, 2 * GIB), 1])
    assert (vramp.stats().headroom_bytes, control.get_simple_vram_headroom()) == (2 * GIB, GIB)
    vbar = ModelVBAR(2 * GIB, 0)
    assert (
        sum(vbar_fault(weight) is not None and not vbar_unpin(weight) for weight in map(vbar.alloc, [PAGE] * 64)) == 32
    )
    cuda.cuMemFree_v2(cuda.cuMemAlloc_v2(2 * GIB))
    assert vbar.loaded_size() == 0


def resident_pages():
    vbar = ModelVBAR(4 * GIB, 0)
    count = sum(vbar_fault(weight) is not None and not vbar_unpin(weight) for weight in map(vbar.alloc, [PAGE] * 128))
    vbar.close()
    return count


@pytest.mark.parametrize(("foreign", "expected"), [(0, 3 * GIB), (768 * MIB, 3 * GIB), (2 * GIB, 1792 * MIB)])
def test_the_reserve_includes_what_others_hold_but_the_card_is_never_filled(control, cuda, foreign, expected):
    vramp.init(headroom="256M")
    control.set_simple_vram_headroom(GIB)
    cuda.simulator["foreign_bytes:0"] = foreign
    try:
        assert until(lambda: resident_pages() * PAGE == expected)
    finally:
        cuda.simulator["foreign_bytes:0"] = 0
    assert until(lambda: resident_pages() * PAGE == 3 * GIB)


def until(is_reached):
    """The ledger takes a change in free memory for its own for most of a second."""
    deadline = time.monotonic() + 30
    while not (reached := is_reached()) and time.monotonic() < deadline:
        time.sleep(1)
    return reached


def test_bytes_that_were_never_saved_never_miss(control, cuda):
    saved = []
    vbar = ModelVBAR(2 * PAGE, 0, pageout_callback=lambda offset, length: saved.append(offset))
    low, written, neighbour = vbar.alloc(PAGE), vbar.alloc(MIB), vbar.alloc(MIB)
    signature = vbar_fault(written)
    vbar_fault(low), vbar_fault(neighbour), vbar_unpin(low), vbar_unpin(written)
    vbar.free_memory(2 * PAGE)
    assert (saved, vbar.get_watermark()) == ([0], 0) and vbar_signature_compare(vbar_fault(written), signature)
    vbar_unpin(written), vbar_unpin(neighbour)
    assert (saved, vbar_fault(written)) == ([0, PAGE], None)
    vbar.close()


def test_a_higher_reserve_runs_callbacks_at_the_next_fault_which_reports_their_failure(control, cuda):
    called = []

    def save(offset, length):
        called.append(offset // PAGE)
        if offset == 2 * PAGE:
            raise OSError("the disk is full")

    vbar = ModelVBAR(4 * PAGE, 0, pageout_callback=save)
    whole, first = vbar.alloc(4 * PAGE), (vbar, vbar.base_addr, PAGE)
    vbar_fault(whole), vbar_unpin(whole)
    control.set_simple_vram_headroom(4 * GIB - PAGE)
    assert called == []
    for expected in ([3, 2], [3, 2, 2]):
        with pytest.raises(RuntimeError, match="page-out callback"):
            vbar_fault(first)
        assert (called, vbar.get_residency()) == (expected, [1, 1, 1, 0])
    vbar.close()


def test_the_members_of_lib(control, cuda, tmp_path):
    lib, vbar, flags = control.lib, ModelVBAR(3 * PAGE, 0), (ctypes.c_uint8 * 3)()
    vbar_fault((vbar, vbar.base_addr + PAGE, 1))
    lib.vbar_get_residency.argtypes = [ctypes.c_void_p]
    lib.vbar_get_residency(vbar._devctx, vbar._ptr, flags, 3)
    assert (list(flags), lib.get_total_vram_usage(control.get_devctx(0))) == ([0, 3, 0], PAGE)
    vbar.unpin(vbar.base_addr + PAGE, 1)
    vbar.set_watermark_limit(vbar.max_size)
    assert vbar.free_memory(PAGE) == 0
    lib.vbars_reset_watermark_limits(vbar._devctx)
    assert vbar.free_memory(PAGE) == PAGE
    lib.set_simple_vram_headroom(ctypes.c_int64(5 * MIB))
    assert control.get_simple_vram_headroom() == 5 * MIB and "vramp." in lib._name
    (tmp_path / "file").write_bytes(b"abc")
    mapping = lib.model_mmap_allocate(bytes(tmp_path / "file"))
    assert lib.model_mmap_bounce(mapping) and ctypes.string_at(lib.model_mmap_get(mapping), 3) == b"abc"
    lib.model_mmap_deallocate(mapping)
    address = lib.alloc_fn(MIB, 0, None)
    cuda.cuMemsetD8_v2(address, 1, MIB)
    lib.free_fn(address, MIB, 0, None)
    assert control.get_total_vram_usage() == 0 and model_vbar.lib is host_buffer.lib is lib


def resident_host_bytes():
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * 4096


def test_a_host_buffer_survives_its_size_boundaries(control, cuda, caplog):
    with caplog.at_level(logging.WARNING):
        assert HostBuffer(0, 0, 0).size == 0 and not caplog.records
        buffer = HostBuffer(0, 0, 64 * MIB)
        first = buffer.extend(MIB)
        ctypes.memset(first, 7, MIB)
        buffer.extend(63 * MIB)
        for _ in range(1000):
            with pytest.raises(RuntimeError, match="limit is 67108864"):
                buffer.extend(1)
    assert len(caplog.records) == 1 and ctypes.string_at(first, MIB) == b"\x07" * MIB
    full = resident_host_bytes()
    buffer.truncate(0)
    assert cuda.simulator["registered_bytes"] == 0
    # Under Wine, that file of /proc describes another process.
    assert WINDOWS or full - resident_host_bytes() > 48 * MIB
    assert buffer.extend(2 * MIB) == first
    for _ in range(10_000):
        assert buffer.extend(8192) == first + 2 * MIB
        buffer.truncate(2 * MIB)


def test_a_dropped_host_buffer_leaves_no_registration_behind(control, cuda):
    buffer = HostBuffer(0, 0, 8 * MIB)
    buffer.extend(MIB)
    cuda.cuMemHostRegister_v2(buffer.extend(MIB, register=False), MIB, 1)
    del buffer
    gc.collect()
    assert cuda.simulator["registered_bytes"] == 0


def test_file_transfers_work_on_a_thread_with_no_context_and_their_slots_can_be_released(control, cuda, tmp_path):
    (tmp_path / "file").write_bytes(content := bytes(range(256)) * (20 << 10))
    address = cuda.cuMemAlloc_v2(len(content))
    with open(tmp_path / "file", "rb") as file:
        for _ in range(2):
            reader = threading.Thread(
                target=host_buffer.read_file_to_device, args=(file, 0, len(content), 0, address, 0)
            )
            reader.start()
            reader.join()
            frees = cuda.simulator["calls:cuMemFreeHost"]
            host_buffer.cleanup_file_reader()
            assert cuda.simulator["calls:cuMemFreeHost"] > frees and cuda.read(address, len(content)) == content
            cuda.cuMemsetD8_v2(address, 0, len(content))
        with pytest.raises(RuntimeError, match=r"\bfile, at offset .* ends at 5242880"):
            host_buffer.read_file_to_device(file, 1, len(content), 0, address, 0)
    with pytest.raises(RuntimeError, match="closed file"):
        host_buffer.read_file_to_device(file, 0, 1, 0, address, 0)
    cuda.cuMemFree_v2(address)


@pytest.mark.parametrize("parts", [[4], [1, 1, 1, 1]])
def test_truncating_undoes_a_registration_that_is_not_one_part(control, cuda, parts):
    buffer = HostBuffer(0, 0, 8 * MIB)
    for size in parts:
        buffer.extend(size * MIB, register=False)
    cuda.cuMemHostRegister_v2(buffer.get_raw_address() + MIB, 3 * MIB, 1)
    buffer.truncate(MIB)
    assert (buffer.size, cuda.simulator["registered_bytes"]) == (MIB, 0)


def test_one_unpin_may_release_very_many_faults(control, monkeypatch):
    monkeypatch.setattr(model_vbar, "PAGE", page := 2 * MIB)
    vbar = ModelVBAR(1100 * page, 0)
    assert all(vbar_fault(vbar.alloc(page)) for _ in range(1100))
    vbar.unpin(vbar.base_addr, vbar.max_size)
    assert vbar.free_memory(1e32) == vbar.max_size


def test_a_monitor_may_read_a_closed_vbar(control):
    vbar = ModelVBAR(PAGE, 0)
    vbar.close()
    assert (vbar.get_watermark(), vbar.loaded_size(), vbar.get_residency()) == (0, 0, [0])
