"""Malloc graphs, within what the original survives."""

import threading
from collections import Counter

from comfy_aimdo import malloc_graph

from .client import MIB, cuda, new_stream, note, outcome, stamp, stamp_of

SIZES = (100, 4096, MIB, 3 * MIB, 20 * MIB)


def random_body(random, depth):
    """Steps that free all that they allocate: a size, the index of a live block, or a scope."""
    steps, live = [], 0
    for _ in range(random.randint(1, 5)):
        if depth < 2 and random.random() < 0.35:
            steps.append((random.choice("ab"), random_body(random, depth + 1)))
        elif live and random.random() < 0.4:
            steps.append(-1 - random.randrange(live))
            live -= 1
        else:
            steps.append(random.choice(SIZES))
            live += 1
    return steps + [-1] * live


def run(graph, stream, body, addresses, breaks):
    live = []
    for step in body:
        if isinstance(step, tuple):
            graph.push(step[0])
            run(graph, stream, step[1], addresses, breaks)
            breaks.append(graph.pop())
        elif step > 0:
            addresses.append(cuda.cuMemAllocAsync(step, stream.cuda_stream))
            live.append((addresses[-1], step, len(addresses) % 256))
            stamp(*live[-1])
        else:
            address, size, value = live.pop(step)
            assert stamp_of(address, size) == {value}
            cuda.cuMemFreeAsync(address, stream.cuda_stream)


def play(random):
    stream, bodies = new_stream(), [random_body(random, 0) for _ in range(3)]
    graph, earlier, visits = malloc_graph.record(stream), {}, Counter()
    for number in range(12):
        index, addresses, breaks = random.randrange(len(bodies)), [], []
        if number:
            graph.push()
        run(graph, stream, bodies[index], addresses, breaks)
        breaks.append(graph.pop())
        visits[index] += 1
        # The original sometimes reports a new scope's break a second time.
        breaks = "any" if visits[index] == 2 else breaks
        note(f"pass of body {index}", (breaks, earlier.setdefault(index, addresses) == addresses, graph.rogue_count))
    cuda.cuCtxSynchronize()


def block(stream, size=MIB):
    cuda.cuMemFreeAsync(cuda.cuMemAllocAsync(size, stream.cuda_stream), stream.cuda_stream)


def message(call, *arguments):
    try:
        return call(*arguments)
    except RuntimeError as error:
        return str(error)[: len("aimdo memory compile error")]


def scopes():
    stream, other = new_stream(), new_stream()
    graph = malloc_graph.record(stream)
    graph._comfy_active = True
    note("a second graph, and a second root", [message(malloc_graph.record, stream), message(graph.push)])
    results = []
    for name, size in [("block", MIB), ("block", MIB), ("block", 2 * MIB), ("inner", 100), (None, 0), (None, 0)]:
        results.append(graph.iterate(name))
        size and block(stream, size)
    note("iterate", [*results, graph.iterate(), graph.pop(), message(graph.pop)])
    for size in (MIB, 5 * MIB):
        graph.push()
        graph.resume()
        graph.pause()
        graph.pause(sync=True)
        block(stream, size)
        graph.resume(sync=True)
        with graph.use_stream(other):
            block(stream, size)
        elsewhere = threading.Thread(target=lambda: note("on another thread", message(graph.pop)))
        elsewhere.start()
        elsewhere.join()
        note("unrecorded allocations", graph.pop())
    cuda.cuCtxSynchronize()


def rogues_and_abort():
    stream = new_stream()
    for ending in ("pop", "abort"):
        graph = malloc_graph.record(stream)
        graph.push("block")
        rogue = cuda.cuMemAllocAsync(20 * MIB, stream.cuda_stream)
        stamp(rogue, 20 * MIB, 5)
        if ending == "pop":
            graph.pop()
        getattr(graph, ending)()
        note(ending, graph.rogue_count)
        del graph
        later = malloc_graph.record(stream)
        address = cuda.cuMemAllocAsync(20 * MIB, stream.cuda_stream)
        stamp(address, 20 * MIB, 6)
        cuda.cuMemFreeAsync(address, stream.cuda_stream)
        later.pop()
        note("the rogue", (stamp_of(rogue, 20 * MIB), cuda.status.cuMemFree_v2(rogue)))
        del later


def an_asserted_break():
    stream = new_stream()
    breaks = {
        "a shorter pass": lambda: message(graph.pop),
        "a new scope": lambda: message(graph.push, "new"),
        "another size": lambda: outcome(block, stream, 2 * MIB),
    }
    for what, depart in breaks.items():
        graph = malloc_graph.record(stream, assert_graph_breaks=True)
        block(stream)
        note("the first pass", graph.pop())
        graph.push()
        note(what, (depart(), message(graph.pause), message(graph.pop)))
        outcome(graph.abort)


FIXED = (scopes, rogues_and_abort, an_asserted_break)
