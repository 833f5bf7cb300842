"""Switching, creating, destroying and resetting contexts, and peer access between them."""

from .pointers import ask_about
from .transcript import ask, require, succeeds
from .world import Kind


def switch_context(world):
    world.make_current(None if world.chance(0.1) else world.pick(world.contexts))


def change_peer_access(world):
    context = world.pick(world.contexts)
    if not (peer := world.pick(other for other in world.contexts if other.device != context.device)):
        return
    with world.inside(context):
        if world.chance(0.7):
            if succeeds("cuCtxEnablePeerAccess", peer, 0):
                context.peers.append(peer)
        else:
            disable_peer_access(world, context, peer)


def disable_peer_access(world, context, peer):
    world.settle_all()
    with world.inside(context):
        if succeeds("cuCtxDisablePeerAccess", peer):
            context.peers.remove(peer)


def create_context(world):
    device = world.pick(world.devices)
    world.make_current(None)
    handle = require("cuCtxCreate", None, 0, device)
    require("cuCtxPopCurrent")
    world.make_current(world.add_context(handle, device, primary=False))


def vacate(world, context):
    """Forgets all that goes with the context, and returns the plain blocks among it."""
    world.settle_all()
    world.drop_graphs(graph for graph in world.graphs if graph.context is context)
    lost = [block for block in world.blocks if block.context is context]
    for block in lost:
        if block.kind is Kind.FROM_GRAPH:
            with world.inside(context):
                require("cuMemFree", block)
        world.forget_block(block)
    world.contexts.remove(context)
    for other in world.contexts:
        other.peers = [peer for peer in other.peers if peer is not context]
    world.make_current(world.pick([context, None]))
    return [block for block in lost if block.kind is Kind.PLAIN]


def check_gone(world, blocks):
    """Call it before anything else is allocated, which could take their addresses."""
    world.make_current(world.pick(world.contexts))
    for block in blocks[:3]:
        ask_about(world, block, 0)


def destroy(world, context):
    lost = vacate(world, context)
    require("cuCtxDestroy", context)
    check_gone(world, lost)


def destroy_context(world):
    destroy(world, world.pick(context for context in world.contexts if not context.primary))


def reset_primary_context(world):
    context, by_release = world.pick(context for context in world.contexts if context.primary), world.chance(0.5)
    lost = vacate(world, context)
    require("cuDevicePrimaryCtxRelease" if by_release else "cuDevicePrimaryCtxReset", context.device)
    ask("cuMemAlloc", 4096)
    ask("cuMemAllocAsync", 4096, 0)
    check_gone(world, lost)
    handle = require("cuDevicePrimaryCtxRetain", context.device)
    if not by_release:
        require("cuDevicePrimaryCtxRelease", context.device)
    world.make_current(None)
    world.make_current(world.add_context(handle, context.device, primary=True))


ACTIONS = {switch_context: 4, change_peer_access: 2}
