"""`MallocGraph`."""

import types
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import MIB, raises

import vramp


@pytest.fixture
def graph(stream):
    with vramp.MallocGraph(stream) as graph:
        yield graph


@pytest.fixture
def temporary(cuda, stream):
    """Allocates and frees, and gives the address."""

    def temporary(size=MIB, on=stream):
        address = cuda.cuMemAllocAsync(size, on)
        cuda.cuMemFreeAsync(address, on)
        return address

    return temporary


def test_later_passes_replay_the_first_without_mapping(graph, temporary):
    def one_pass():
        with graph.step():
            addresses = [temporary(3 * MIB)]
            with graph.scope("outer"), graph.scope("inner"):
                assert graph.stats().depth == 3
                return [*addresses, temporary(5 * MIB)]

    first, maps = one_pass(), vramp.stats().maps
    assert one_pass() == one_pass() == first
    stats = graph.stats()
    assert (stats.passes, stats.placed, stats.replayed, stats.breaks, stats.depth) == (3, 2, 4, 0, 0)
    assert vramp.stats().maps == maps


def test_pop_reports_a_break(graph, temporary):
    def visit(size):
        graph.push("block")
        temporary(size)
        return graph.pop()

    graph.begin()
    assert [visit(size) for size in (MIB, MIB, 8 * MIB, MIB)] == [False, False, True, False]
    graph.pop()
    assert graph.stats().depth == 0


def test_a_strict_break_names_its_scope_and_leaves_the_graph_usable(stream, temporary):
    def one_pass(size):
        with graph.step(), graph.scope("attention"):
            temporary(size)

    with vramp.MallocGraph(stream, strict=True) as graph:
        one_pass(MIB)
        with raises("GRAPH_BREAK", "attention"):
            one_pass(8 * MIB)
        assert graph.stats().depth == 0
        one_pass(MIB)
        # Cut short, the visit is a break too, and that must not hide the exception.
        with pytest.raises(ZeroDivisionError), graph.step(), graph.scope("attention"):
            raise ZeroDivisionError


def test_an_exception_aborts_the_pass_and_live_blocks_survive(cuda, stream, graph, temporary):
    with pytest.raises(ZeroDivisionError), graph.step():
        graph.push("left open")
        block = cuda.cuMemAllocAsync(MIB, stream)
        cuda.write(block, b"alive")
        raise ZeroDivisionError
    assert (graph.stats().depth, graph.stats().live_rogues) == (0, 1)
    with graph.step(), graph.scope("left open"):
        other = cuda.cuMemAllocAsync(MIB, stream)
        cuda.write(other, b"other")
        cuda.cuMemFreeAsync(other, stream)
    assert cuda.read(block, 5) == b"alive"
    cuda.cuMemFreeAsync(block, stream)


def test_an_exception_caught_inside_the_step_closes_only_its_scope(graph):
    with graph.step():
        with pytest.raises(ZeroDivisionError), graph.scope("block"):
            raise ZeroDivisionError
        assert graph.stats().depth == 1


@pytest.mark.parametrize("method", ["abort", "reset"])
def test_open_blocks_end_quietly_after_an_abort_from_another_thread(graph, method):
    with graph.step(), graph.scope("block"), graph.paused(), ThreadPoolExecutor() as pool:
        pool.submit(getattr(graph, method)).result()
    with graph.step():
        assert graph.stats().depth == 1


def test_a_scope_left_open_is_an_error_that_ends_the_pass(graph):
    with raises("GRAPH_STATE", "push"), graph.step():
        graph.push("left open")
    assert graph.stats().depth == 0


def test_a_nested_step_is_refused_and_the_outer_one_goes_on(graph):
    with graph.step():
        with raises("GRAPH_STATE"), graph.step():
            pass
        assert graph.stats().depth == 1


def test_pauses_nest(graph, temporary):
    with graph.step():
        with graph.paused():
            with graph.paused():
                temporary()
            temporary()
        assert graph.stats().placed == 0
        temporary()
        assert graph.stats().placed == 1


def test_use_stream_switches_at_once_and_back_after_a_with_block(graph, stream, temporary):
    def watches(on):
        before = vramp.stats().graph_allocations
        temporary(on=on)
        return vramp.stats().graph_allocations > before

    with graph.step():
        with graph.use_stream(types.SimpleNamespace(cuda_stream=0)):
            assert (watches(0), watches(stream)) == (True, False)
        assert (watches(0), watches(stream)) == (False, True)
        graph.use_stream(0)
        assert (watches(0), watches(stream)) == (True, False)


def test_reset_forgets_and_gives_memory_back(graph, temporary):
    with graph.step():
        temporary()
    assert vramp.stats().graph_bytes == graph.stats().held_bytes > 0
    graph.reset()
    assert (graph.stats().steps, vramp.stats().graph_bytes) == (0, 0)


def test_misuse_is_named(graph):
    with raises("GRAPH_STATE"), graph.scope("outside a step"):
        pass
    with graph.step():
        with raises("INVALID_ARGUMENT", "null"):
            graph.push("a\0b")
        with pytest.raises(TypeError, match="string"):
            graph.push(3)
    for stream in (None, "default", 1.5):
        with pytest.raises(TypeError, match="stream"):
            vramp.MallocGraph(stream)
    graph.close()
    with raises("INVALID_HANDLE"):
        graph.begin()
