"""No view outlives its memory, and no memory outlives its last view."""

import contextlib
import ctypes
import gc
import threading

import pytest
from support import MIB, output, python, raises, required, simulated

import vramp

SIZE = 8 * MIB
# Each makes something that covers the last bytes of a view, and does not hold the view itself.
MAKERS = {
    "view": lambda view: view,
    "slice": lambda view: view[MIB:][-9:],
    "cast": lambda view: memoryview(view.cast("I")).cast("B").toreadonly(),
    "ctypes": lambda view: (ctypes.c_ubyte * SIZE).from_buffer(view),
    "numpy": lambda view: required("numpy").frombuffer(view, "u1")[5:],
}


@pytest.fixture
def held(cuda):
    """The host memory that has been taken since the test began."""
    cuda.cuMemFree_v2(cuda.cuMemAlloc_v2(1))
    before = vramp.stats().host_bytes
    return lambda: vramp.stats().host_bytes - before


def filled():
    buffer = vramp.HostBuffer(4 * SIZE)
    buffer.resize(SIZE)
    buffer.view()[:] = b"\7" * SIZE
    return buffer


@pytest.mark.parametrize("maker", MAKERS)
@pytest.mark.parametrize("change", ["close", "shrink", "drop"])
def test_the_bytes_stay_until_the_last_view_is_gone(cuda, held, change, maker):
    buffer = filled()
    buffer.lock(MIB, MIB)
    made = MAKERS[maker](buffer.view())
    if change == "drop":
        del buffer
        gc.collect()
    else:
        buffer.close() if change == "close" else buffer.resize(0)
        assert (buffer.size, cuda.simulator["registered_bytes"]) == (0, 0)
    assert (made[-1], held()) == (7, SIZE)
    del made
    assert held() == cuda.simulator["registered_bytes"] == 0


def test_only_what_views_reach_is_kept(held):
    with filled() as buffer:
        low, high = buffer.view(0, MIB), buffer.view(2 * MIB, MIB)
    assert held() == 3 * MIB
    high.release()
    assert (held(), low[-1]) == (MIB, 7)
    low.release()
    assert held() == 0


def test_a_buffer_that_waits_for_a_view_is_closed_or_small_all_the_same(held):
    with filled() as buffer:
        view = buffer.view()
        buffer.resize(MIB)
        for call in (buffer.view, buffer.lock, buffer.is_locked):
            with raises("INVALID_ARGUMENT", "not a range within 1048576"):
                call(MIB, 1)
    buffer.close()
    for call in (buffer.view, lambda: buffer.resize(1), lambda: buffer.lock(0, 1)):
        with raises("INVALID_HANDLE"):
            call()
    assert buffer.closed and view[-1] == 7


def test_growing_again_under_a_view_keeps_the_new_bytes_and_locks(held):
    with filled() as buffer:
        buffer.lock(MIB, MIB)
        old = buffer.view()
        buffer.resize(MIB)
        buffer.resize(2 * MIB)
        buffer.lock(MIB, MIB)
        buffer.view()[-1] = 9
        del old
        assert (buffer.view()[-1], buffer.is_locked(MIB, MIB), held()) == (9, True, 2 * MIB)


def test_a_locked_part_keeps_its_pages_when_the_buffer_shrinks_into_it(held):
    with filled() as buffer:
        buffer.lock(0, 4 * MIB)
        buffer.resize(MIB)
        buffer.resize(SIZE)
        assert (buffer.view()[4 * MIB - 1], buffer.view()[4 * MIB]) == (7, 0)


def test_views_come_and_go_while_another_thread_resizes(held):
    wrong, done = [], threading.Event()

    def use():
        while not done.is_set():
            with contextlib.suppress(vramp.Error):
                view = buffer.view(MIB, 1)
                view[0] = 7
                wrong.extend(view[0] for _ in range(100) if view[0] != 7)
                del view

    with filled() as buffer:
        (thread := threading.Thread(target=use)).start()
        for size in [0, 2 * MIB] * 300 + [0]:
            buffer.resize(size)
        done.set(), thread.join()
        assert (wrong, held()) == ([], 0)


def test_a_buffer_that_holds_its_own_view_is_collected(held):
    buffer = filled()
    buffer.own = buffer.view()
    del buffer
    gc.collect()
    assert held() == 0


def test_a_view_may_be_left_at_exit():
    source = """
        import simulated, vramp
        simulated.start()
        with vramp.HostBuffer("4M") as buffer:
            buffer.resize("4M")
            view = buffer.view()
        print(view[-1])
    """
    assert output(*simulated(), *python(source)) == "0\n"


def test_a_scratch_buffer_stays_under_its_view(cuda):
    with vramp.ScratchBuffer(SIZE) as scratch:
        scratch.grow(SIZE)
        view = scratch.view()
        cuda.write(view.address, b"kept")
    with raises("INVALID_HANDLE"):
        scratch.grow(1)
    assert cuda.read(view.__cuda_array_interface__["data"][0], 4) == b"kept"
    del view
    assert vramp.stats().scratch_bytes == 0


def test_a_view_of_a_closed_region_or_model_cannot_be_wrapped(cuda):
    source = ctypes.create_string_buffer(MIB)
    with vramp.Region(SIZE) as region, vramp.Model(SIZE) as model:
        views = [region.view(), model.declare(MIB, vramp.HostSource(ctypes.addressof(source), source)).view()]
    for view in views:
        with raises("INVALID_HANDLE", "is closed"):
            _ = view.__cuda_array_interface__
