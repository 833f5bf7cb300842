"""`Region` and `ScratchBuffer`."""

import copy
import ctypes
import gc
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import GIB, MIB, raises

import vramp
from vramp import PageFlags

PAGE = 4 * MIB
ABSENT, RESIDENT, PINNED = PageFlags(0), PageFlags.RESIDENT, PageFlags.RESIDENT | PageFlags.PINNED


def resident_region(pages, **options):
    region = vramp.Region(pages * PAGE, page_size=PAGE, **options)
    with region.pinned(0, region.size) as signature:
        assert signature is not None
    return region


def test_the_signature_changes_only_when_the_bytes_may_have(cuda):
    with vramp.Region(2 * PAGE, page_size=PAGE) as region:
        with region.pinned(PAGE, 100) as first:
            cuda.write(region.base + PAGE, b"weights")
            assert region.pages() == [ABSENT, PINNED]
        with region.pinned(PAGE, 100) as again:
            assert (again, cuda.read(region.base + PAGE, 7)) == (first, b"weights")
        assert region.pages() == [ABSENT, RESIDENT]

        region.invalidate(PAGE, 100)
        with region.pinned(PAGE, 100) as invalidated:
            assert invalidated not in (None, first)
        assert region.evict() == PAGE
        region.prioritize()
        with region.pinned(PAGE, 100) as evicted:
            assert evicted not in (None, first, invalidated)


def test_a_miss_is_none_and_pins_nothing(cuda):
    vramp.init(max_vram=2 * PAGE)
    with vramp.Region(3 * PAGE, page_size=PAGE) as region:
        with region.pinned(0, 3 * PAGE) as signature:
            assert (signature, region.stats().pinned_bytes) == (None, 0)
        with raises("NOT_PINNED"):
            region.unpin(0, 3 * PAGE)


def test_an_exception_drops_the_pin(cuda):
    with vramp.Region(PAGE) as region:
        with pytest.raises(ZeroDivisionError), region.pinned(0, PAGE):
            raise ZeroDivisionError
        assert region.pages() == [RESIDENT]


@pytest.mark.parametrize(
    "name_streams",
    [
        lambda stream: [],
        lambda stream: [stream],
        lambda stream: [ctypes.c_void_p(stream)],
        lambda stream: [types.SimpleNamespace(cuda_stream=stream)],
        lambda stream: [0, stream],
    ],
    ids=["none", "raw", "ctypes", "torch", "several"],
)
def test_eviction_waits_for_the_streams_named(cuda, stream, name_streams):
    copied = cuda.cuMemAlloc_v2(4)
    with vramp.Region(PAGE) as region:
        region.fault(0, PAGE)
        cuda.write(region.base, b"last")
        cuda.cuMemcpyDtoDAsync_v2(copied, region.base, 4, stream)
        region.unpin(0, PAGE, *name_streams(stream))
        assert region.evict() == PAGE
        cuda.cuStreamSynchronize(stream)
    assert cuda.read(copied, 4) == b"last"
    cuda.cuMemFree_v2(copied)


@pytest.mark.parametrize("change", ["none", "prioritize", "deprioritize"])
def test_pressure_takes_the_lowest_priority(cuda, change):
    with resident_region(1) as older, resident_region(1) as newer:
        {"none": lambda: None, "prioritize": older.prioritize, "deprioritize": newer.deprioritize}[change]()
        vramp.init(max_vram=PAGE)
        assert older.pages() + newer.pages() == ([ABSENT, RESIDENT] if change == "none" else [RESIDENT, ABSENT])


def test_watermark_and_floor(cuda):
    with resident_region(4) as region:
        region.set_watermark(3 * PAGE)
        assert region.fault(3 * PAGE, 1) is None
        region.set_floor(PAGE)
        assert (region.evict(1), region.evict()) == (PAGE, PAGE)
        assert region.stats() == vramp.RegionStats(
            base=region.base,
            size=4 * PAGE,
            page_size=PAGE,
            resident_bytes=PAGE,
            pinned_bytes=0,
            watermark=PAGE,
            floor=PAGE,
        )


def test_page_out_sees_the_bytes_before_they_go(cuda):
    saved = {}
    with resident_region(2, page_out=lambda at, size: saved.update({at: cuda.read(region.base + at, size)})) as region:
        with region.pinned(PAGE, 5):
            cuda.write(region.base + PAGE, b"dirty")
        region.evict(1)
    assert saved.keys() == {PAGE} and len(saved[PAGE]) == PAGE and saved[PAGE].startswith(b"dirty")


def disk_is_full(offset, size):
    raise OSError("the disk is full")


@pytest.mark.parametrize(
    "need_memory",
    [
        lambda region: region.evict(),
        lambda region: vramp.Region(PAGE).fault(0, PAGE),
        lambda region: vramp.ScratchBuffer(PAGE).grow(PAGE),
        lambda region: vramp.init(max_vram=2 * MIB),
    ],
    ids=["evict", "fault", "grow", "init"],
)
def test_a_page_out_exception_reaches_the_call_that_needed_the_memory(cuda, need_memory):
    vramp.init(max_vram=PAGE)
    with resident_region(1, page_out=disk_is_full) as region:
        with raises("CALLBACK_FAILED") as caught:
            need_memory(region)
        assert str(caught.value.__cause__) == "the disk is full"
        assert region.pages() == [RESIDENT]


def test_a_region_with_a_page_out_callback_cannot_spread_its_misses(cuda):
    with raises("INVALID_ARGUMENT", match="cannot spread its misses"):
        vramp.Region(MIB, page_out=disk_is_full, spread_misses=True)


def test_an_interrupt_during_page_out_stays_an_interrupt(cuda):
    def interrupted(offset, size):
        raise KeyboardInterrupt

    with resident_region(1, page_out=interrupted) as region:
        with pytest.raises(KeyboardInterrupt):
            region.evict()
        assert region.pages() == [RESIDENT]


def test_a_page_out_exception_inside_an_allocation_is_logged(cuda, caplog):
    vramp.init(max_vram=PAGE)
    with resident_region(1, page_out=disk_is_full, page_out_in_hooks=True) as region:
        assert cuda.status.cuMemAlloc_v2(PAGE) != 0
        assert "the disk is full" in caplog.text and region.pages() == [RESIDENT]


async def saves_when_awaited(offset, size):
    pass


def saves_when_iterated(offset, size):
    yield


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("save", [saves_when_awaited, saves_when_iterated])
def test_a_callback_that_has_not_run_when_it_returns_loses_no_page(cuda, save):
    with vramp.Region(PAGE, page_size=PAGE, page_out=save) as region:
        region.fault(0, 1), region.unpin(0, 1)
        with raises("CALLBACK_FAILED"):
            region.evict()
        assert region.pages() == [RESIDENT]


def test_a_region_that_its_own_callback_refers_to_is_collected(cuda):
    class Model:
        def __init__(self):
            self.region = resident_region(1, page_out=self.save)

        def save(self, offset, size):
            raise AssertionError("a destroyed region is not saved")

    Model()
    gc.collect()
    assert vramp.stats().weight_bytes == 0


def test_a_region_collected_during_a_callback_is_destroyed_later(cuda):
    doomed = [resident_region(1)]
    with resident_region(1, page_out=lambda offset, size: doomed.clear()) as region:
        region.evict()
    assert vramp.stats().weight_bytes == PAGE
    vramp.Region(PAGE).close()
    assert vramp.stats().weight_bytes == 0


def test_a_view_describes_its_range_and_keeps_the_region(cuda):
    region = resident_region(2)
    base, view = region.base, region.view(PAGE + 8, 100)
    assert view.__cuda_array_interface__ == {
        "version": 3,
        "shape": (100,),
        "strides": None,
        "typestr": "|u1",
        "data": (base + PAGE + 8, False),
    }
    assert (region.view().size, region.view(PAGE).size) == (2 * PAGE, PAGE)
    del region
    assert vramp.stats().weight_bytes == 2 * PAGE
    del view
    assert vramp.stats().weight_bytes == 0


@pytest.mark.parametrize("method", ["fault", "unpin", "invalidate", "view"])
def test_bad_ranges_are_refused(cuda, method):
    with vramp.Region(PAGE) as region:
        for offset, size in [(0, 0), (PAGE, 1), (1, PAGE), (-1, 1), (0, -1), (1 << 64, 1), (0, (1 << 64) + 1)]:
            with raises("INVALID_ARGUMENT"):
                getattr(region, method)(offset, size)
        with pytest.raises(TypeError, match="`size` must be an integer"):
            getattr(region, method)(0, 1.0)


def test_bad_regions_are_refused(cuda):
    for code, size, options in [
        ("INVALID_ARGUMENT", 0, {}),
        ("INVALID_ARGUMENT", PAGE, {"device": 2}),
        ("INVALID_ARGUMENT", PAGE, {"page_out_in_hooks": True}),
        ("NO_CONTEXT", PAGE, {"device": 1}),
        ("LIMIT_EXCEEDED", 1 << 60, {}),
    ]:
        with raises(code):
            vramp.Region(size, **options)
    with pytest.raises(TypeError, match="callable"):
        vramp.Region(PAGE, page_out="file")


def test_a_bad_stream_leaves_no_pin(cuda):
    with vramp.Region(PAGE) as region:
        with pytest.raises(TypeError, match="stream"), region.pinned(0, PAGE, "default"):
            pass
        assert region.stats().pinned_bytes == 0


def test_a_closed_region_refuses_everything_but_closing(cuda):
    region = resident_region(1)
    with pytest.raises(TypeError, match="copied"):
        copy.copy(region)
    region.close()
    region.close()
    for call in (region.stats, region.view, region.evict, lambda: region.fault(0, 1)):
        with raises("INVALID_HANDLE"):
            call()


def test_scratch_grows_in_place_and_evicts_weights(cuda):
    vramp.init(max_vram=3 * PAGE)
    with resident_region(2) as region, vramp.ScratchBuffer(16 * GIB) as scratch:
        assert (scratch.size, scratch.grow(1)) == (0, 2 * MIB)
        cuda.write(scratch.base, b"kept")
        assert scratch.grow(2 * PAGE) == scratch.size == scratch.view().size == 2 * PAGE
        assert cuda.read(scratch.view().address, 4) == b"kept"
        assert region.pages() == [RESIDENT, ABSENT]
        with raises("OUT_OF_MEMORY"):
            scratch.grow(4 * PAGE)
        with raises("INVALID_ARGUMENT"):
            scratch.grow(scratch.capacity + 1)
        with raises("INVALID_ARGUMENT"):
            scratch.view(0, 2 * PAGE + 1)


def test_threads_that_fault_one_range_each_get_their_own_answer():
    def count_hits(region):
        hits = 0
        for turn in range(2000):
            if region.fault(0, PAGE) is not None:
                region.unpin(0, PAGE)
                hits += 1
            region.set_watermark(turn % 2 * PAGE)
        return hits

    with resident_region(1) as region, ThreadPoolExecutor() as threads:
        assert 0 < sum(threads.map(count_hits, [region] * 4)) < 8000
        assert PageFlags.PINNED not in region.pages()[0]
