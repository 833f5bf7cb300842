"""What the offload benchmark measures. Each case yields the rows of its table."""

from __future__ import annotations

import ctypes
import functools
import gc
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import offload_models
import torch
from device import MIB
from offload_models import Subject, Workload
from offload_peers import PEERS
from torch import nn

import vramp
import vramp.torch

Rows = Iterator[tuple[str, float]]
WARM_UP_PASSES, TIMED_PASSES = 2, 5
# vramp's plan follows the activations and the timings of the last few passes.
SETTLING_PASSES = 10
SECONDS_OF_BATCHES = 1.0
FITTING_ROUNDS = 21


@dataclass
class Reference:
    """A workload with every weight resident."""

    seconds: float
    activation_bytes: int
    output: torch.Tensor


def seconds_of(work: Callable[[], object], repeats: int = 1) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / repeats


def seconds_per_pass(subject: Subject, workload: Workload) -> float:
    work = functools.partial(workload, subject.model)
    seconds_of(work, max(WARM_UP_PASSES // subject.passes, 1))
    # The host's speed drifts, which a short pass shows. So it gets more batches, and the best counts.
    repeats, batches = max(TIMED_PASSES // subject.passes, 1), list[float]()
    while sum(batches) * repeats < SECONDS_OF_BATCHES:
        batches.append(seconds_of(work, repeats))
    return min(batches) / subject.passes


def settle(subject: Subject, workload: Workload) -> None:
    seconds_of(functools.partial(workload, subject.model), max(SETTLING_PASSES // subject.passes, 1))


@functools.cache
def link_bytes_per_second(to_host: bool = False) -> float:
    host = torch.empty(256 * MIB, dtype=torch.uint8, pin_memory=True)
    device = torch.empty_like(host, device="cuda")
    target, source = (host, device) if to_host else (device, host)
    return host.nbytes / min(seconds_of(lambda: target.copy_(source, non_blocking=True)) for _ in range(100))


def references_for(subject: Subject) -> dict[str, Reference]:
    link_bytes_per_second()
    references = {}
    for name, workload in subject.workloads.items():
        seconds = seconds_per_pass(subject, workload)
        torch.cuda.reset_peak_memory_stats()
        output = workload(subject.model).cpu()
        references[name] = Reference(seconds, torch.cuda.max_memory_allocated() - subject.weight_bytes, output)
    return references


def release_memory() -> None:
    gc.collect()
    torch.cuda.synchronize()
    # cuBLAS's workspace lies among the resident model's weights, and would keep their pages.
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def check_output(name: str, output: torch.Tensor, expected: torch.Tensor) -> None:
    if not torch.equal(output.cpu(), expected.cpu()):
        raise RuntimeError(f"{name}: the output is not the resident model's")


def against_the_limit(name: str, subject: Subject, workload: Workload, reference: Reference, exact: bool) -> Rows:
    seconds = seconds_per_pass(subject, workload)
    must_stream = subject.weight_bytes + reference.activation_bytes - subject.cap
    limit = max(reference.seconds, must_stream / link_bytes_per_second())
    yield f"{name}: resident, ms", reference.seconds * 1e3
    yield f"{name}: activation peak, MiB", reference.activation_bytes / MIB
    yield f"{name}: limit, ms", limit * 1e3
    yield f"{name}: offloaded, ms", seconds * 1e3
    yield f"{name}: ratio to the limit", seconds / limit
    output = workload(subject.model).cpu()
    if exact:
        check_output(name, output, reference.output)
    elif not torch.equal(output, reference.output):
        yield f"{name}: elements unlike the resident model's", int((output != reference.output).sum())


def overlap(name: str, subject: Subject, workload: Workload) -> Rows:
    before = vramp.torch.stats(subject.model)
    seconds_of(lambda: workload(subject.model))
    after = vramp.torch.stats(subject.model)
    books = vramp.stats()
    yield f"{name}: held for activations and libraries, MiB", (books.held_bytes - books.weight_bytes) / MIB
    print(f"{name}:\n{after}", file=sys.stderr)
    yield f"{name}: of that, PyTorch's, MiB", torch.cuda.memory_reserved() / MIB
    yield f"{name}: ring, MiB", after.ring_bytes / MIB
    yield f"{name}: streamed, MiB", (after.copied_bytes - before.copied_bytes) / subject.passes / MIB
    yield f"{name}: link busy, ms", (after.link_busy_ns - before.link_busy_ns) / subject.passes / 1e6
    yield f"{name}: compute waiting, ms", (after.compute_wait_ns - before.compute_wait_ns) / subject.passes / 1e6


def host_bytes() -> tuple[int, int]:
    """This process's anonymous memory, and all of the machine's outside the page cache, which covers locked buffers."""

    def total(path: str, field: str) -> int:
        return 1024 * sum(map(int, re.findall(rf"^{field}:\s+(\d+) kB", Path(path).read_text(), re.MULTILINE)))

    ctypes.CDLL(None).malloc_trim(0)
    machine = functools.partial(total, "/proc/meminfo")
    page_cache = machine("Cached") + machine("Buffers") - machine("Shmem")
    return total("/proc/self/smaps", "Anonymous"), machine("MemTotal") - machine("MemFree") - page_cache


def by_from_pretrained(subject: Subject) -> nn.Module:
    return vramp.torch.offload(subject.from_pretrained() if subject.folder else subject.model)


def by_weights_option(subject: Subject) -> nn.Module:
    from transformers import AutoConfig, AutoModelForCausalLM

    with vramp.torch.meta_parameters():
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(subject.folder)).eval()
    return vramp.torch.offload(model, weights=subject.folder)


def loading(name: str, subject: Subject, load: Callable[[Subject], nn.Module]) -> Rows:
    before = host_bytes()
    yield f"{name}: loading, ms", seconds_of(lambda: setattr(subject, "model", load(subject))) * 1e3
    for kind, earlier, now in zip(("anonymous memory", "all memory beyond the page cache"), before, host_bytes()):
        yield f"{name}: growth of {kind}, MiB", (now - earlier) / MIB


def over_the_cap(
    build: Callable[[], Subject], contender: str, load: Callable[[Subject], nn.Module] = by_from_pretrained
) -> Rows:
    subject = build()
    suffix = "" if load is by_from_pretrained else ", with weights="
    subject.workloads = {name + suffix: workload for name, workload in subject.workloads.items()}
    references = references_for(subject)
    yield "link, GB/s", link_bytes_per_second() / 1e9
    subject.model.to("meta" if subject.folder else "cpu")
    release_memory()
    if contender in ("vramp", "spill"):
        vramp.init(max_vram=subject.cap)
    if contender == "vramp":
        yield from loading(next(iter(subject.workloads)), subject, load)
    else:
        # A peer's split is fixed, so it has to leave room for the largest workload.
        room = subject.cap - max(reference.activation_bytes for reference in references.values())
        subject.model = PEERS[contender](subject.from_pretrained() if subject.folder else subject.model, room)
    for name, workload in subject.workloads.items():
        if contender in ("vramp", "spill"):
            settle(subject, workload)
        torch.cuda.reset_peak_memory_stats()
        yield from against_the_limit(name, subject, workload, references[name], exact=contender == "vramp")
        if contender == "vramp":
            yield from overlap(name, subject, workload)
        else:
            yield f"{name}: PyTorch's peak, MiB", torch.cuda.max_memory_reserved() / MIB


def fits(build: Callable[[], Subject], contender: str) -> Rows:
    """Each short round is compared by itself, since the host's speed drifts. A second resident copy shows the noise."""
    subject = build()
    name, workload = next(iter(subject.workloads.items()))
    models: list[nn.Module] = [subject.model, vramp.torch.offload(build().model), build().model]
    for _ in range(SETTLING_PASSES):
        check_output(name, *(workload(model) for model in models[:2]))
    rounds = []
    for _ in range(FITTING_ROUNDS):
        seconds = [0.0] * len(models)
        for index in (0, 1, 2, 2, 1, 0):
            seconds[index] += seconds_of(functools.partial(workload, models[index])) / 2 / subject.passes
        rounds.append((seconds[0], seconds[1] / seconds[0], seconds[2] / seconds[0]))
    resident, offloaded, control = map(statistics.median, zip(*rounds))
    yield f"{name}, fitting: resident, ms", resident * 1e3
    yield f"{name}, fitting: percentage over resident", 100 * (offloaded - 1)
    yield f"{name}, fitting: the same for a resident copy", 100 * (control - 1)


def full_flux(quantised: str = "") -> Callable[[str], Rows]:
    return functools.partial(over_the_cap, functools.partial(offload_models.flux, 19, 38, quantised))


CASES: dict[str, Callable[[str], Rows]] = {
    "blocks": functools.partial(over_the_cap, offload_models.blocks),
    "llama": functools.partial(over_the_cap, offload_models.llama),
    "flux": full_flux(),
    "small-flux": functools.partial(over_the_cap, functools.partial(offload_models.flux, 3, 8)),
    "flux-nf4": full_flux("NF4"),
    "flux-int8": full_flux("int8"),
    "experts": functools.partial(over_the_cap, offload_models.experts),
    # Decoding is bound by the host, so it shows the guard's cost most.
    "llama-fits": functools.partial(fits, functools.partial(offload_models.llama, new_tokens=4)),
    "blocks-fit": functools.partial(fits, offload_models.blocks),
    "file": functools.partial(over_the_cap, offload_models.llama, load=by_weights_option),
}
