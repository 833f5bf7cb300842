"""Memory pools: making, choosing, opening, trimming and measuring them."""

from cuda.bindings import driver as cu

from .transcript import Named, ask, require, succeeds
from .world import MIB, Pool, grant, location

Attribute = cu.CUmemPool_attribute
MOST_CREATED_POOLS = 3


def pick_pool(world):
    return world.pick(world.default_pools + world.created_pools)


def new_pool(world, device, most_bytes=0):
    properties = cu.CUmemPoolProps()
    properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location = location(device)
    properties.maxSize = most_bytes
    handle = require("cuMemPoolCreate", Named(f"device {device}, limit {most_bytes}", properties))
    return Pool(world.name("pool"), int(handle), device, {device})


def create_pool(world):
    if len(world.created_pools) < MOST_CREATED_POOLS:
        world.created_pools.append(new_pool(world, world.pick(world.devices)))


def destroy(world, pool):
    """Its blocks live on. A default pool refuses."""
    is_abandoned = "destroy_pool" in world.left_out and pool in world.created_pools
    if is_abandoned or succeeds("cuMemPoolDestroy", pool):
        world.created_pools.remove(pool)
        if world.current_pools[pool.device] is pool:
            world.current_pools[pool.device] = world.default_pools[pool.device]


def destroy_pool(world):
    destroy(world, pick_pool(world))


def choose_pool(world):
    pool = pick_pool(world)
    require("cuDeviceSetMemPool", pool.device, pool)
    world.current_pools[pool.device] = pool


def exceed_the_limit_of_a_pool(world):
    stream = world.pick(world.streams())
    device = stream.context.device
    pool = new_pool(world, device, 32 * MIB)
    require("cuDeviceSetMemPool", device, pool)
    with world.naming(stream):
        if outputs := ask("cuMemAllocAsync", 100 * MIB, stream):
            require("cuMemFreeAsync", Named("over the limit", outputs[0]), stream)
    require("cuDeviceSetMemPool", device, world.current_pools[device])
    require("cuMemPoolDestroy", pool)


def set_access(world, pool, device, allowed):
    if not allowed:
        world.settle_all()
    if succeeds("cuMemPoolSetAccess", pool, grant(device, allowed), 1):
        (pool.open_to.add if allowed else pool.open_to.discard)(device)


def change_access(world):
    pool, device = pick_pool(world), world.pick(world.devices)
    set_access(world, pool, device, device == pool.device or world.chance(0.7))
    ask("cuMemPoolGetAccess", pool, Named(f"device {device}", location(device)), describe=int)


def trim(world):
    pool, threshold = pick_pool(world), Attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    keep = world.pick([0, 0, 8 * MIB, (1 << 64) - 1])
    ask("cuMemPoolSetAttribute", pool, threshold, Named(str(keep), cu.cuuint64_t(keep)))
    ask("cuMemPoolGetAttribute", pool, threshold, describe=int)
    ask("cuMemPoolTrimTo", pool, world.pick([0, 8 * MIB]))


def measure(world):
    # The figure depends on timing while a free is queued.
    world.settle_all()
    ask("cuMemPoolGetAttribute", pick_pool(world), Attribute.CU_MEMPOOL_ATTR_USED_MEM_CURRENT, describe=int)


def restore_pools(world):
    for pool in list(world.created_pools):
        destroy(world, pool)
    for pool in world.default_pools:
        require("cuDeviceSetMemPool", pool.device, pool)
        for device in sorted(pool.open_to - {pool.device}):
            set_access(world, pool, device, False)


ACTIONS = {
    create_pool: 1,
    destroy_pool: 1,
    choose_pool: 1,
    exceed_the_limit_of_a_pool: 0.5,
    change_access: 2,
    trim: 2,
    measure: 1,
}
