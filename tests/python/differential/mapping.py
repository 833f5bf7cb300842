"""The program's own virtual memory management."""

from cuda.bindings import driver as cu

from .transcript import Named, ask, require, succeeds
from .world import MIB, Block, Kind, grant, location

PAGE = 2 * MIB


def on_device(device):
    properties = cu.CUmemAllocationProp()
    properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location = location(device)
    return Named(f"device {device}", properties)


def map_pages(world):
    device, pages = world.pick(world.devices), world.random.randint(1, 3)
    address = int(require("cuMemAddressReserve", pages * PAGE, 0, 0, 0))
    block = Block(world.name("mapped"), address, pages * PAGE, Kind.MAPPED, open_to={device})
    for offset in range(0, block.size, PAGE):
        handle = Named(world.name("handle"), require("cuMemCreate", PAGE, on_device(device), 0))
        require("cuMemMap", block.at(offset), PAGE, 0, handle, 0)
        if world.chance(0.5):
            require("cuMemRelease", handle)
        else:
            block.handles.append(handle)
    require("cuMemSetAccess", block, block.size, grant(device), 1)
    other = world.pick(world.devices)
    if succeeds("cuMemSetAccess", block, block.size, grant(other), 1):
        block.open_to.add(other)
    world.add_block(block)


def unmap(world, block):
    world.settle(block)
    world.forget_block(block)
    require("cuMemUnmap", block, block.size)
    for handle in block.handles:
        require("cuMemRelease", handle)
    require("cuMemAddressFree", block, block.size)


def unmap_pages(world):
    if block := world.pick(block for block in world.blocks if block.kind is Kind.MAPPED):
        unmap(world, block)


def create_an_odd_page(world):
    device = world.pick(world.devices)
    size, device, flags = world.pick([(0, device, 0), (PAGE + 1, device, 0), (1 << 50, device, 0), (PAGE, 99, 0)])
    ask("cuMemCreate", size, on_device(device), flags)


ACTIONS = {map_pages: 2, unmap_pages: 2, create_an_odd_page: 1}
