"""Every call that can copy between two device addresses, each in one form: `copy(cuda, name, to, source, stream)`.

A call with rows copies part of each, so that a wrong pitch or offset shows. `expected` gives the target's bytes.
"""

import struct

SIZE = 1024
WIDTH, ROWS, LAYERS, PITCH, ROWS_IN_LAYER, X, Y = 24, 3, 2, 64, 5, 8, 1
UNIFIED, DEVICE, POINTER, IN_STREAM_ORDER, DURING_THE_CALL = 4, 2, 1, 1, 2

LINES = ["cuMemcpy", "cuMemcpyDtoD_v2", "cuMemcpyAsync", "cuMemcpyDtoDAsync_v2"]
LINES += ["cuMemcpyWithAttributesAsync", "cuMemcpyBatchAsync_v2"]
FLAT = ["cuMemcpy2D_v2", "cuMemcpy2DUnaligned_v2", "cuMemcpy2DAsync_v2"]
SOLID = ["cuMemcpy3D_v2", "cuMemcpy3DAsync_v2", "cuMemcpy3DWithAttributesAsync", "cuMemcpy3DBatchAsync_v2"]
CALLS = LINES + FLAT + SOLID
PEER_CALLS = ["cuMemcpyPeer", "cuMemcpyPeerAsync", "cuMemcpy3DPeer", "cuMemcpy3DPeerAsync"]
PATTERN = bytes(1 + index % 251 for index in range(SIZE))


def per_thread(name):
    return name + ("_ptsz" if "Async" in name else "_ptds")


def words(*values):
    return struct.pack(f"{len(values)}Q", *values)


def expected(name):
    if "2D" not in name and "3D" not in name:
        return PATTERN
    copied, layers = bytearray(SIZE), LAYERS if "3D" in name else 1
    for start in ((layer * ROWS_IN_LAYER + Y + row) * PITCH + X for layer in range(layers) for row in range(ROWS)):
        copied[start : start + WIDTH] = PATTERN[start : start + WIDTH]
    return bytes(copied)


def arguments(name, to, source, contexts):
    target_context, source_context = contexts
    if "3DBatch" in name or "3DWith" in name:
        operands = [words(POINTER, address + Y * PITCH + X, PITCH, ROWS_IN_LAYER, 0) for address in (source, to)]
        operation = b"".join([*operands, words(WIDTH, ROWS, LAYERS, IN_STREAM_ORDER)])
        return [1, operation, 0] if "Batch" in name else [operation, 0]
    if "3D" in name:
        kind = DEVICE if "Peer" in name else UNIFIED
        ends = [(source, source_context), (to, target_context)]
        sides = [words(X, Y, 0, 0, kind, 0, address, 0, context, PITCH, ROWS_IN_LAYER) for address, context in ends]
        return [b"".join([*sides, words(WIDTH, ROWS, LAYERS)])]
    if "2D" in name:
        return [b"".join(words(X, Y, UNIFIED, 0, address, 0, PITCH) for address in (source, to)) + words(WIDTH, ROWS)]
    if "Batch" in name:
        # Three copies, of which the last has other attributes.
        starts, attributes = (0, 100, 600), words(IN_STREAM_ORDER, 0, 0, DURING_THE_CALL, 0, 0)
        lists = [words(*(address + start for start in starts)) for address in (to, source)]
        return [*lists, words(100, 500, SIZE - 600), 3, attributes, words(0, 2), 2]
    if "Peer" in name:
        return [to, target_context, source, source_context, SIZE]
    return [to, source, SIZE, *([words(IN_STREAM_ORDER, 0, 0)] if "With" in name else [])]


def copy(cuda, name, to, source, stream, contexts=(0, 0)):
    getattr(cuda, name)(*arguments(name, to, source, contexts), *([stream] if "Async" in name else []))
