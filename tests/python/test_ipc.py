"""Legacy CUDA IPC between processes."""

import contextlib
import itertools
import os

import cuda_driver as cu
import pytest
from remote import Remote
from support import MIB, SIMULATOR, simulated

LAZY_PEER_ACCESS = 1
NOBODY = 65534
SIZES = {"small": 1000, "large": 5 * MIB + 3}
each_size = pytest.mark.parametrize("size", SIZES.values(), ids=SIZES)


@pytest.fixture
def start(capfd):
    """Starts processes, which must print nothing. The options are those of `vramp run`."""
    with contextlib.ExitStack() as stack:

        def start(*options, with_vramp=True):
            remote = Remote(*simulated(*options)) if with_vramp else Remote(LD_PRELOAD=SIMULATOR)
            return stack.enter_context(contextlib.closing(remote))

        yield start
    assert capfd.readouterr().err == ""


@pytest.fixture
def exporter(start):
    return start()


@pytest.fixture
def importer(start):
    return start()


def export(exporter, size, data=b"shared"):
    # A small block is then not the first in its page.
    exporter.write(exporter.cuMemAlloc_v2(1000), b"private")
    block = exporter.cuMemAlloc_v2(size)
    exporter.write(block, data)
    return block, exporter.cuIpcGetMemHandle(block)


def open_handle(importer, handle):
    return importer.cuIpcOpenMemHandle_v2(handle, LAZY_PEER_ACCESS)


def code_of_opening(importer, handle):
    return importer.call("status.cuIpcOpenMemHandle_v2", handle, LAZY_PEER_ACCESS)


@each_size
def test_each_side_sees_the_others_writes(exporter, importer, size):
    block, handle = export(exporter, size)
    view = open_handle(importer, handle)
    assert importer.read(view, 6) == b"shared"
    importer.write(view + size - 4, b"back")
    assert exporter.read(block + size - 4, 4) == b"back"
    exporter.write(block + 100, b"again")
    assert importer.read(view + 100, 5) == b"again"

    importer.cuIpcCloseMemHandle(view)
    assert exporter.read(block, 6) == b"shared"
    assert (exporter.stats().plain_allocations, exporter.stats().driver_allocations) == (2, 0)
    assert exporter.simulated("violations") == importer.simulated("violations") == 0


@each_size
def test_an_opened_handle_is_described_as_its_block_and_cannot_be_freed(exporter, importer, size):
    block, _ = export(exporter, size)
    view = open_handle(importer, exporter.cuIpcGetMemHandle(block + 512))
    assert importer.read(view, 6) == b"shared"
    assert importer.cuMemGetAddressRange_v2(view + size - 1) == (view, size)
    assert importer.cuPointerGetAttribute(cu.POINTER_CONTEXT, view + 8) == importer.cuCtxGetCurrent()
    assert importer.call("status.cuMemFree_v2", view) == cu.INVALID_VALUE


def test_blocks_of_one_page_are_opened_and_closed_separately(exporter, importer):
    first, second = (open_handle(importer, export(exporter, 1000, data)[1]) for data in (b"one", b"two"))
    assert (importer.read(first, 3), importer.read(second, 3)) == (b"one", b"two")
    importer.cuIpcCloseMemHandle(first)
    assert importer.read(second, 3) == b"two"


@each_size
def test_opening_twice_gives_one_address_that_lasts_until_the_second_close(exporter, importer, size):
    block, handle = export(exporter, size)
    view = open_handle(importer, handle)
    assert open_handle(importer, exporter.cuIpcGetMemHandle(block)) == view
    importer.cuIpcCloseMemHandle(view)
    assert importer.read(view, 6) == b"shared"
    importer.cuIpcCloseMemHandle(view)
    assert importer.call("status.cuIpcCloseMemHandle", view) == cu.INVALID_VALUE
    assert importer.read(open_handle(importer, handle), 6) == b"shared"


def test_closing_waits_for_queued_work(exporter, importer):
    block, handle = export(exporter, MIB)
    view = open_handle(importer, handle)
    importer.cuMemsetD8Async(view, ord("x"), 6, importer.cuStreamCreate(cu.NON_BLOCKING))
    importer.cuIpcCloseMemHandle(view)
    assert exporter.read(block, 6) == b"xxxxxx"


@each_size
def test_shared_memory_stays_in_place_while_the_exporter_runs_short(start, importer, size):
    exporter = start("--max-vram", "64M")
    block, handle = export(exporter, size)
    view = open_handle(importer, handle)
    for other_size in (40 * MIB, MIB, 50 * MIB):
        other = exporter.cuMemAllocAsync(other_size, 0)
        exporter.cuMemsetD8Async(other, 0, other_size, 0)
        exporter.cuMemFreeAsync(other, 0)
    exporter.trim()
    assert importer.read(view, 6) == b"shared"
    importer.write(view, b"intact")
    assert exporter.read(block, 6) == b"intact"


@each_size
def test_sharing_again_and_again_leaks_nothing(exporter, importer, size):
    def share_and_measure():
        block = exporter.cuMemAlloc_v2(size)
        importer.cuIpcCloseMemHandle(open_handle(importer, exporter.cuIpcGetMemHandle(block)))
        exporter.cuMemFree_v2(block)
        exporter.trim()
        importer.trim()
        books = [
            side.simulated(key) for side in (exporter, importer) for key in ("used_bytes:0", "mappings", "handles")
        ]
        return books, exporter.descriptors() + importer.descriptors()

    _, descriptors_at_first = share_and_measure()
    books, descriptors = [share_and_measure() for _ in range(20)][-1]
    assert books == [0] * 6
    # The exporter may not have hung up on its last caller yet.
    assert descriptors <= descriptors_at_first + 2


def test_an_importer_without_vramp_gets_an_error(start, exporter):
    assert code_of_opening(start(with_vramp=False), export(exporter, MIB)[1]) == cu.INVALID_VALUE


def test_count_mode_exports_to_an_importer_without_vramp(start):
    importer = start(with_vramp=False)
    assert importer.read(open_handle(importer, export(start("--mode", "count"), MIB)[1]), 6) == b"shared"


def test_count_mode_imports_from_the_arena(start, exporter):
    importer = start("--mode", "count")
    assert importer.read(open_handle(importer, export(exporter, MIB)[1]), 6) == b"shared"


def test_a_handle_from_an_exporter_without_vramp_opens(start, importer):
    view = open_handle(importer, export(start(with_vramp=False), MIB)[1])
    assert importer.read(view, 6) == b"shared"
    importer.cuIpcCloseMemHandle(view)


@each_size
def test_the_handle_of_a_freed_block_does_not_open_its_successor(exporter, importer, size):
    block, handle = export(exporter, size)
    exporter.cuMemFree_v2(block)
    assert code_of_opening(importer, handle) == cu.INVALID_HANDLE
    assert exporter.cuMemAlloc_v2(size) == block
    exporter.write(block, b"second")
    fresh = exporter.cuIpcGetMemHandle(block)
    assert code_of_opening(importer, handle) == cu.INVALID_HANDLE
    assert importer.read(open_handle(importer, fresh), 6) == b"second"


def test_a_reset_ends_the_exporters_handles(exporter, importer):
    _, handle = export(exporter, MIB)
    exporter.cuDevicePrimaryCtxReset_v2(0)
    assert code_of_opening(importer, handle) == cu.INVALID_HANDLE


@pytest.mark.parametrize("ending", ["exit", "kill", "kill beside a forked child", "exec"])
def test_a_handle_dies_with_its_exporter(exporter, importer, ending):
    _, handle = export(exporter, MIB)
    if ending == "exit":
        exporter.send("exit")
        assert exporter.process.wait() == 0
    elif ending == "exec":
        exporter.start_afresh()
        export(exporter, MIB)
    else:
        if "child" in ending:
            exporter.fork_a_child_that_lingers()
        exporter.kill()
    assert code_of_opening(importer, handle) == cu.INVALID_HANDLE


def test_an_importer_can_close_and_carry_on_after_the_exporter_dies(exporter, importer):
    view = open_handle(importer, export(exporter, MIB)[1])
    exporter.kill()
    importer.cuIpcCloseMemHandle(view)
    assert importer.simulated("mappings") == importer.simulated("violations") == 0


def test_the_exporter_carries_on_after_an_importer_dies(start, exporter, importer):
    _, handle = export(exporter, MIB)
    open_handle(importer, handle)
    importer.kill()
    successor = start()
    assert successor.read(open_handle(successor, handle), 6) == b"shared"


def test_a_forked_childs_exit_leaves_the_exporters_handles_valid(exporter, importer):
    _, handle = export(exporter, MIB)
    assert exporter.fork_a_child_that_exits() == 0
    assert importer.read(open_handle(importer, handle), 6) == b"shared"


def test_exec_keeps_no_descriptor_of_shared_memory_open(exporter, importer):
    at_first = exporter.descriptors(), importer.descriptors()
    open_handle(importer, export(exporter, MIB)[1])
    exporter.start_afresh()
    importer.start_afresh()
    assert (exporter.descriptors(), importer.descriptors()) == at_first


def test_a_damaged_handle_never_opens_other_memory(exporter, importer):
    export(exporter, 1000, b"before")
    _, handle = export(exporter, 1000)
    export(exporter, 1000, b"behind")
    refusals = 0
    for index in range(len(handle.bytes)):
        damaged = cu.IpcHandle.from_buffer_copy(handle)
        damaged.bytes[index] ^= 3
        if code := code_of_opening(importer, damaged):
            assert code in (cu.INVALID_VALUE, cu.INVALID_HANDLE)
            refusals += 1
        else:
            # The byte was padding.
            view = open_handle(importer, damaged)
            assert (importer.read(view, 6), importer.cuMemGetAddressRange_v2(view)) == (b"shared", (view, 1000))
            importer.cuIpcCloseMemHandle(view)
            importer.cuIpcCloseMemHandle(view)
    assert refusals >= 16
    assert importer.simulated("mappings") == 0
    assert importer.read(open_handle(importer, handle), 6) == b"shared"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_is_refused(start, exporter, importer):
    _, handle = export(exporter, MIB)
    stranger = start()
    stranger.become_user(NOBODY)
    assert code_of_opening(stranger, handle) != cu.SUCCESS
    assert stranger.simulated("calls:cuMemImportFromShareableHandle") == 0
    assert importer.read(open_handle(importer, handle), 6) == b"shared"


@each_size
@pytest.mark.parametrize("failing", ["export", "open", "close"])
def test_any_failing_driver_call_leaks_nothing_and_the_next_try_succeeds(exporter, importer, size, failing):
    victim, (_, handle) = exporter if failing == "export" else importer, export(exporter, size)
    importer.cuIpcCloseMemHandle(open_handle(importer, handle))
    descriptors = importer.descriptors()
    for k in itertools.count(1):
        injected = victim.simulated("injected")
        victim.simulate("fail_call", 0 if failing == "close" else k)
        opens = 1 + (code_of_opening(importer, handle) == cu.SUCCESS)
        victim.simulate("fail_call", 0)
        view = open_handle(importer, handle)
        assert importer.read(view, 6) == b"shared"
        for _ in range(opens - 1):
            importer.cuIpcCloseMemHandle(view)
        victim.simulate("fail_call", k if failing == "close" else 0)
        code = importer.call("status.cuIpcCloseMemHandle", view)
        victim.simulate("fail_call", 0)
        if code != cu.SUCCESS:
            importer.cuIpcCloseMemHandle(view)
        importer.trim()
        assert [importer.simulated(key) for key in ("handles", "mappings", "violations")] == [0, 0, 0], k
        assert importer.descriptors() == descriptors
        if victim.simulated("injected") == injected:
            assert k > 1
            break


@each_size
def test_a_handle_opens_only_after_a_wake_and_then_prevents_sleep(exporter, importer, size):
    _, handle = export(exporter, size)
    exporter.sleep()
    assert code_of_opening(importer, handle) == 400
    exporter.wake()
    view = open_handle(importer, handle)
    with pytest.raises(AssertionError, match="shared with another process"):
        exporter.sleep()
    importer.sleep()
    importer.wake()
    assert importer.read(view, 6) == b"shared"
