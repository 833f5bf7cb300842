"""Faults, pins, watermarks, pressure and page-out."""

import itertools

from comfy_aimdo import control, model_vbar
from comfy_aimdo.model_vbar import ModelVBAR, vbar_fault, vbar_signature_compare, vbar_unpin

from .client import MIB, PAGE, ask, cuda, note, outcome, stamp, stamp_of


def describe(vbar):
    # A pinned page is resident too, whether or not both bits say so.
    pages = "".join("-rPP"[state] for state in vbar.get_residency())
    return pages, vbar.get_watermark(), vbar.loaded_size() // PAGE


def play(random):
    saved = []
    callback = random.choice([None, lambda offset, length: saved.append((offset // MIB, length))])
    vbar = ModelVBAR(10 * PAGE - random.randrange(MIB), 0, pageout_callback=callback)
    weights, signatures, pinned = [], {}, []
    while not isinstance(weight := outcome(vbar.alloc, random.randint(1, random.choice([MIB, 2 * PAGE]))), str):
        weights.append(weight)
    note("layout", ([address - vbar.base_addr for _, address, _ in weights], weight, vbar.get_nr_pages()))
    weights.append((vbar, weights[1][1], weights[4][1] - weights[1][1]))

    def fault():
        index = random.randrange(len(weights))
        _, address, size = weight = weights[index]
        pages = range((address - vbar.base_addr) // PAGE, -(-(address + size - vbar.base_addr) // PAGE))
        if callback and pages.stop > vbar.get_watermark() and all(vbar.get_residency()[pages.start : pages.stop]):
            # The original misses here, although it has not saved the bytes.
            return None
        if (signature := vbar_fault(weight)) is None:
            return note(f"fault {index}", None)
        pinned.append(weight)
        is_same = vbar_signature_compare(signature, signatures.get(index))
        signatures[index] = signature
        note(f"fault {index}", (is_same, [bool(number) for number in signature]))
        if weight is not weights[-1]:
            note("bytes", stamp_of(address, size)) if is_same else stamp(address, size, index)

    def unpin():
        vbar_unpin(pinned.pop(random.randrange(len(pinned))) if pinned else random.choice([None, *weights]))

    def some_bytes():
        return random.choice([0, 1, PAGE, random.randrange(12 * PAGE)])

    actions = {
        fault: 12,
        unpin: 12,
        vbar.prioritize: 3,
        vbar.deprioritize: 1,
        model_vbar.vbars_reset_watermark_limits: 1,
        lambda: ask("set_watermark", vbar.set_watermark, some_bytes()): 1,
        lambda: ask("set_watermark_limit", vbar.set_watermark_limit, random.randrange(10 * PAGE)): 1,
        lambda: ask("free_memory", vbar.free_memory, random.choice([some_bytes(), 1e15])): 2,
    }
    for action in random.choices(list(actions), list(actions.values()), k=150):
        action()
        note("state", (describe(vbar), model_vbar.vbars_analyze(0) // PAGE, saved))
        saved.clear()
    vbar.close()
    vbar.close()
    note("closed", (model_vbar.vbars_analyze(), saved))


def limits():
    ask("a VBAR on no device", ModelVBAR, PAGE, 1)
    total = cuda.cuMemGetInfo_v2()[1]
    vbar = ModelVBAR(3 * total, 0)
    note("page count is the device's", abs(vbar.get_nr_pages() - total / PAGE) < 1)
    _, far, near = vbar.alloc(2 * total), vbar.alloc(MIB), (vbar, vbar.base_addr, 2 * PAGE)
    note("a fault past it", vbar_fault(far))
    signatures = vbar_fault(near), vbar_fault((vbar, vbar.base_addr, 1))
    note("unlike signatures", outcome(vbar_signature_compare, *signatures))
    for page in (1, 0, 0):
        vbar.unpin(vbar.base_addr + page * PAGE, PAGE)
        note("unpinned a page at a time", vbar.get_residency()[0] & 2)
    vbar.close()


def sweep(weights):
    hits = [vbar_fault(weight) is not None and not vbar_unpin(weight) for weight in weights]
    return "all" if all(hits) else "a prefix" if hits == sorted(hits, reverse=True) and any(hits) else hits


def pressure():
    control.set_simple_vram_headroom(cuda.cuMemGetInfo_v2()[1] - 48 * PAGE)
    count = 72
    small, large = ModelVBAR(16 * PAGE, 0), ModelVBAR(count * PAGE, 0)
    few, many = [small.alloc(PAGE) for _ in range(16)], [large.alloc(PAGE) for _ in range(count)]
    note("the small model", sweep(few))
    note("the large one, twice", [sweep(many), sweep(many), small.loaded_size()])
    note("it has what the reserve leaves", 46 <= large.loaded_size() // PAGE <= 48)
    before = large.loaded_size()
    block = cuda.cuMemAlloc_v2(8 * PAGE)
    note("an allocation evicts", 0 < large.loaded_size() < before)
    cuda.cuMemFree_v2(block)
    small.prioritize()
    note("the small one's turn", [sweep(few), sweep(many), sweep(few)])
    control.set_simple_vram_headroom(256 * MIB)
    small.close()
    large.close()


def a_failing_callback():
    failing = [True]

    def save(offset, length):
        if failing:
            raise OSError("the disk is full")

    vbar = ModelVBAR(2 * PAGE, 0, pageout_callback=save)
    _, address, size = weight = vbar.alloc(2 * PAGE)
    signature = vbar_fault(weight)
    stamp(address, size, 7)
    vbar.set_watermark(0)
    note("unpin", outcome(vbar_unpin, weight))
    vbar.prioritize()
    ask("free_memory", vbar.free_memory, PAGE)
    ask("set_watermark", vbar.set_watermark, 0)
    vbar.prioritize()
    note("afterwards", (describe(vbar), vbar_signature_compare(vbar_fault(weight), signature), stamp_of(address, size)))
    vbar_unpin(weight)
    failing.clear()
    ask("free_memory", vbar.free_memory, 2 * PAGE)
    vbar.close()


def callbacks_in_order():
    called, total = [], cuda.cuMemGetInfo_v2()[1]

    def save(offset, length):
        called.append(offset // PAGE)
        if offset // PAGE == failing:
            raise OSError("the disk is full")

    def unpin_above_the_watermark():
        vbar_fault(whole)
        vbar.set_watermark(3 * PAGE)
        vbar_unpin(whole)

    def fault_after_a_higher_reserve():
        control.set_simple_vram_headroom(total - 3 * PAGE - MIB)
        note("after the setter", called)
        vbar_fault((vbar, vbar.base_addr, 1))

    evictions = (lambda: vbar.set_watermark(3 * PAGE), unpin_above_the_watermark, fault_after_a_higher_reserve)
    for failing, evict in itertools.product((None, 4, 5), evictions):
        vbar = ModelVBAR(6 * PAGE, 0, pageout_callback=save)
        vbar_fault(whole := vbar.alloc(6 * PAGE))
        vbar_unpin(whole)
        note(f"{evict.__name__} with {failing} failing", (outcome(evict), called, describe(vbar)))
        called.clear()
        vbar.close()
        control.set_simple_vram_headroom(256 * MIB)


FIXED = (limits, pressure, a_failing_callback, callbacks_in_order)
