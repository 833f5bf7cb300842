"""Streams, and the fills and copies that stand in for kernels."""

from .transcript import Named, require
from .world import Stream

MOST_STREAMS = 8


def queue_fill(world, block, stream):
    offset, size = world.span(block)
    require("cuMemsetD8Async", block.at(offset), world.random.randrange(256), size, stream)


def queue_copy(world, target, source, stream):
    (to, room), (start, size) = world.span(target), world.span(source)
    require("cuMemcpyDtoDAsync", target.at(to), source.at(start), min(room, size), stream)


def fill(world):
    if block := world.pick(world.blocks):
        stream = world.pick(world.streams(block))
        world.order(block, stream)
        with world.inside(stream.context):
            queue_fill(world, block, stream)


def copy(world):
    pair = world.random.sample(world.blocks, 2) if len(world.blocks) > 1 else None
    if pair and (stream := world.pick(world.streams(*pair))):
        for block in pair:
            world.order(block, stream)
        with world.inside(stream.context):
            queue_copy(world, *pair, stream)


def upload(world):
    if block := world.pick(world.blocks):
        null_stream = world.pick(world.streams(block)).context.streams[0]
        offset, size = world.span(block)
        data = world.random.randbytes(min(size, 4096))
        world.order(block, null_stream)
        with world.inside(null_stream.context):
            require("cuMemcpyHtoD", block.at(offset), Named("host", data), len(data))


def read(world):
    if block := world.pick(world.blocks):
        world.read(block)


def create_stream(world):
    context = world.pick(world.contexts)
    if len(context.streams) < MOST_STREAMS:
        with world.inside(context):
            handle = int(require("cuStreamCreate", world.pick([0, 1, 1])))
        context.streams.append(Stream(world.name("stream"), handle, context, True))


def destroy_stream(world):
    """Its work goes on, and its handle may come back as another stream."""
    if stream := world.pick(stream for stream in world.streams() if stream.created):
        for block in world.blocks:
            if block.pending is stream:
                block.pending = world.record(stream)
                world.events.append(block.pending)
        with world.inside(stream.context):
            require("cuStreamDestroy", stream)
        stream.context.streams.remove(stream)


def wait_for_a_stream(world):
    stream = world.pick(world.streams())
    with world.inside(stream.context):
        require("cuStreamSynchronize", stream)


def wait_for_everything(world):
    world.settle_all()


ACTIONS = {
    fill: 8,
    copy: 10,
    upload: 3,
    read: 4,
    create_stream: 4,
    destroy_stream: 2,
    wait_for_a_stream: 1,
    wait_for_everything: 0.5,
}
