"""`comfy_aimdo`'s malloc graph, in the cases that the original does not survive."""

import gc
import itertools
import random
import threading
from types import SimpleNamespace

import cuda_driver
import pytest
from comfy_aimdo import malloc_graph
from comfy_aimdo.model_vbar import ModelVBAR, vbar_fault, vbar_unpin
from support import MIB

import vramp

THREAD_LOCAL = 1


def as_torch(stream):
    return SimpleNamespace(cuda_stream=stream, device=SimpleNamespace(index=0))


@pytest.fixture
def tensors(control, cuda, stream):
    """Each block has a byte of its own, which is checked when it is freed."""
    values = itertools.cycle(range(1, 256))

    def new(size, on=stream):
        block = SimpleNamespace(address=cuda.cuMemAllocAsync(size, on), size=size, value=next(values))
        cuda.cuMemsetD8Async(block.address, block.value, size, on)
        return block

    def free(block, on=stream):
        cuda.cuCtxSynchronize()
        assert cuda.read(block.address, block.size) == bytes([block.value]) * block.size
        cuda.cuMemFree_v2(block.address) if on is None else cuda.cuMemFreeAsync(block.address, on)

    return SimpleNamespace(new=new, free=free)


def test_a_loop_whose_state_escapes_each_block_stops_breaking(tensors, stream):
    graph, breaks = malloc_graph.record(as_torch(stream)), []
    for step in range(4):
        step and graph.push()
        state, results = tensors.new(3 * MIB), []
        for _ in range(6):
            results.append(graph.iterate("block"))
            state, earlier = tensors.new(3 * MIB), state
            tensors.free(earlier)
        results.append(graph.iterate(None))
        tensors.free(state)
        breaks.append(sum([*results, graph.pop()]))
    assert breaks[-2:] == [0, 0] and graph.rogue_count == 24


@pytest.mark.parametrize("seed", range(6))
def test_no_mix_of_calls_shares_a_byte_or_fails_a_free(tensors, control, cuda, stream, seed):
    choose, other, live = random.Random(seed), cuda.cuStreamCreate(cuda_driver.NON_BLOCKING), []
    graph, context = malloc_graph.record(as_torch(stream)), cuda.cuCtxGetCurrent()

    def free_on_another_thread(block):
        thread = threading.Thread(target=lambda: (cuda.cuCtxSetCurrent(context), freed.append(tensors.free(block))))
        freed = []
        thread.start()
        thread.join()
        assert freed

    def free():
        ways = [tensors.free, free_on_another_thread, lambda block: tensors.free(block, choose.choice([other, None]))]
        live and choose.choice(ways)(live.pop(choose.randrange(len(live))))

    def allocate_on_the_other_stream():
        with graph.use_stream(as_torch(other)):
            live.append(tensors.new(MIB, other))

    def end_and_reopen():
        nonlocal graph
        ending = choose.choice(["pop", "abort", "reset", "drop"])
        while ending == "pop" and graph._scopes:
            graph.pop()
        if ending == "drop":
            graph = None
            graph = malloc_graph.record(as_torch(stream))
        else:
            getattr(graph, ending)()
            graph.push()

    actions = {
        lambda: live.append(tensors.new(choose.choice([300, 70_000, 3 * MIB]))): 10,
        free: 11,
        allocate_on_the_other_stream: 1,
        lambda: graph.iterate(choose.choice(["block", "block", "head", None])): 5,
        lambda: choose.choice([graph.pause, graph.resume, graph.resume])(sync=choose.random() < 0.5): 2,
        end_and_reopen: 2,
    }
    for action in choose.choices(list(actions), list(actions.values()), k=300):
        action()
    graph = None
    for block in live:
        tensors.free(block, None)
    cuda.cuStreamDestroy_v2(other)
    assert control.get_total_vram_usage() == 0


def test_running_out_of_memory_is_the_drivers_code_and_the_graph_goes_on(tensors, cuda, stream):
    vramp.init(max_vram=64 * MIB)
    graph = malloc_graph.record(as_torch(stream))
    assert cuda.status.cuMemAllocAsync(128 * MIB, stream) == cuda_driver.OUT_OF_MEMORY
    tensors.free(tensors.new(16 * MIB))
    assert graph.pop() is False and graph.peak_used >= 16 * MIB <= graph.physical_bytes <= graph.virtual_bytes


def test_a_graph_dropped_on_another_thread_frees_its_memory_and_its_thread(tensors, control, stream):
    graphs = [malloc_graph.record(as_torch(stream))]
    tensors.free(tensors.new(8 * MIB))
    dropper = threading.Thread(target=graphs.clear)
    dropper.start()
    dropper.join()
    assert vramp.stats().graph_bytes == 0 and malloc_graph.record(as_torch(stream)).pop() is False


def test_refusals_begin_as_the_originals_do_and_give_the_cause(control, stream):
    graph = malloc_graph.record(as_torch(stream), assert_graph_breaks=True)
    with pytest.raises(RuntimeError, match=r"^aimdo memory compile error: could not start recording: .*pass open"):
        malloc_graph.record(as_torch(stream))
    with pytest.raises(KeyError), graph.use_stream(as_torch(0)):
        raise KeyError
    graph.pop()
    graph.push()
    with pytest.raises(RuntimeError, match=r"^aimdo memory compile error: .*has had a break"):
        graph.iterate("new")
    graph.abort()
    graph.push()
    assert not graph.pop()


def test_an_asserted_break_fails_the_allocation_that_makes_it_and_every_later_call(control, cuda, stream):
    graph = malloc_graph.record(as_torch(stream), assert_graph_breaks=True)
    cuda.cuMemFreeAsync(cuda.cuMemAllocAsync(MIB, stream), stream)
    graph.pop()
    graph.push()
    with pytest.raises(cuda_driver.CudaError) as caught:
        cuda.cuMemAllocAsync(2 * MIB, stream)
    assert caught.value.code == cuda_driver.OUT_OF_MEMORY
    for call in (graph.pause, graph.resume, graph.pop):
        with pytest.raises(RuntimeError, match=r"^aimdo memory compile error"):
            call()
    assert graph.rogue_count == 0


def test_captured_layers_give_the_eager_result_when_capturing_needs_pages_that_weights_hold(tensors, cuda, stream):
    vramp.init(max_vram=128 * MIB)
    capturing, vbar = cuda.cuStreamCreate(cuda_driver.NON_BLOCKING), ModelVBAR(128 * MIB, 0)
    weights, state = [vbar.alloc(32 * MIB) for _ in range(4)], cuda.cuMemAlloc_v2(4096)
    for value, weight in enumerate(weights[:3]):
        vbar_fault(weight)
        cuda.cuMemsetD8_v2(weight[1], value + 1, 4096)
        vbar_unpin(weight)

    def layer(number, on):
        scratch = cuda.cuMemAllocAsync(20 * MIB, on)
        cuda.cuMemsetD8Async(scratch, 0xEE, 20 * MIB, on)
        cuda.cuMemcpyDtoDAsync_v2(scratch, weights[number][1], 16, on)
        cuda.cuMemcpyDtoDAsync_v2(state + 16 * number, scratch, 16, on)
        cuda.cuMemFreeAsync(scratch, on)

    graph, captured = malloc_graph.record(as_torch(stream)), []
    for number in range(2):
        graph.iterate("block")
        assert vbar_fault(weights[number]) is not None
        cuda.cuCtxSynchronize()
        graph.pause(sync=True)
        with graph.use_stream(as_torch(capturing)):
            cuda.cuStreamBeginCapture_v2(capturing, THREAD_LOCAL)
            graph.resume()
            layer(number, capturing)
            graph.pause()
            recorded = cuda.cuStreamEndCapture(capturing)
        graph.resume(sync=True)
        captured.append(cuda.cuGraphInstantiateWithFlags(recorded, 0))
        cuda.cuGraphDestroy(recorded)
    graph.iterate(None), graph.pop()
    assert vbar.get_residency() == [3, 3, 0, 0]
    for _ in range(2):
        graph.push()
        cuda.cuMemsetD8Async(state, 0, 32, stream)
        bystander = tensors.new(12 * MIB)
        for executable in captured:
            graph.iterate(None)
            cuda.cuGraphLaunch(executable, stream)
        tensors.free(bystander)
        graph.pop()
        assert cuda.read(state, 32) == b"\x01" * 16 + b"\x02" * 16
    for executable in captured:
        cuda.cuGraphExecDestroy(executable)
    cuda.cuMemFree_v2(state)
    cuda.cuStreamDestroy_v2(capturing)
    del graph
    gc.collect()
    assert vramp.stats().graph_bytes == 0
