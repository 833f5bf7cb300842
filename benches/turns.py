"""Two unmodified programs of 6 GiB each take turns under `vramp run --share`, on a GPU that has 9 GiB free."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_size_t, c_uint64
from pathlib import Path

from device import GIB, MIB, Device
from link import bytes_per_second
from spill_processes import run, script
from tables import Row, print_rows

FREE = 9 * GIB
# The first turns make host pages, and are reported apart.
FIRST_TURNS, TURNS = 2, 10
BUSY_SECONDS = 16
LAYERS_OF_THE_GGUF = 14


def vramp(*arguments: str) -> list[str]:
    return [str(Path(os.environ["VRAMP_BUILD_DIR"], "vramp")), *arguments]


class Server:
    def __init__(self, stack: contextlib.ExitStack, command: list[str]) -> None:
        shared, pipe = vramp("run", "--share", "--", *command), subprocess.PIPE
        self.child = stack.enter_context(subprocess.Popen(shared, stdin=pipe, stdout=pipe, text=True))
        stack.callback(self.child.kill)
        self.answers: set[str] = set()

    def work(self, seconds: float) -> int:
        """Says how many passes it has made."""
        assert self.child.stdout
        print(seconds, file=self.child.stdin, flush=True)
        passes, digest = self.child.stdout.readline().split()
        self.answers.add(digest)
        return int(passes)

    def seconds_of_an_answer(self) -> float:
        start = time.perf_counter()
        self.work(0)
        return time.perf_counter() - start

    def stats(self) -> dict[str, int]:
        programs = json.loads(subprocess.check_output(vramp("ps", "--json")))["programs"]
        return dict(next(program for program in programs if program["pid"] == self.child.pid)["devices"][0])


class LlamaServer(Server):
    def __init__(self, stack: contextlib.ExitStack, program: str) -> None:
        model = f"{stack.enter_context(tempfile.TemporaryDirectory())}/llama.gguf"
        run(script("large_gguf.py", model, LAYERS_OF_THE_GGUF))
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        options = "--host 127.0.0.1 --ctx-size 1024 --parallel 1 --flash-attn off --offline --log-disable"
        super().__init__(stack, [program, "--model", model, "--port", str(self.port), *options.split()])

    def complete(self) -> None:
        question = {"prompt": list(range(300, 364)), "n_predict": 4, "temperature": 0, "cache_prompt": False}
        body = json.dumps(question | {"return_tokens": True, "ignore_eos": True}).encode()
        with urllib.request.urlopen(f"http://127.0.0.1:{self.port}/completion", body) as reply:
            self.answers.add(str(json.load(reply)["tokens"]))

    def work(self, seconds: float) -> int:
        while not self.answers and self.child.poll() is None:
            with contextlib.suppress(OSError):
                self.complete()
            time.sleep(0.2)
        end, passes = time.perf_counter() + seconds, 0
        while not passes or time.perf_counter() < end:
            self.complete()
            passes += 1
        return passes


def leave_free(device: Device, size: int) -> None:
    free = c_size_t()
    device.call("cuMemGetInfo_v2", byref(free), byref(c_size_t()))
    device.call("cuMemAlloc_v2", byref(c_uint64()), c_size_t(free.value - size))


def in_turn(pair: list[Server], seconds_per_byte: float) -> Iterator[Row]:
    """Each is asked the moment that the other has answered. A turn is what that adds to an answer."""
    alone = [min(server.seconds_of_an_answer() for _ in range(5)) for server in pair]
    first = [[server.seconds_of_an_answer() for server in pair] for _ in range(FIRST_TURNS)]
    before = [server.stats() for server in pair]
    times = [[server.seconds_of_an_answer() for server in pair] for _ in range(TURNS)]
    for index, server in enumerate(pair):
        after, turn = server.stats(), statistics.median(each[index] for each in times) - alone[index]
        missing, out = ((after[key] - before[index][key]) / TURNS for key in ("paged_in_bytes", "paged_out_bytes"))
        yield {
            "holds, MiB": (after["held_bytes"] + after["spilled_bytes"]) / MIB,
            "missing, MiB": missing / MIB,
            "written back, MiB": out / MIB,
            "answer alone, ms": alone[index] * 1e3,
            "slowest early turn, ms": (max(each[index] for each in first) - alone[index]) * 1e3,
            "turn, ms": turn * 1e3,
            "against copying out and in": turn / (missing * seconds_per_byte),
        }


def both_busy(pair: list[Server]) -> Iterator[Row]:
    """Each one's share is the time that its passes would have taken alone."""
    each_pass = []
    for server in pair:
        server.work(0.5)
        start, passes = time.perf_counter(), server.work(2)
        each_pass.append((time.perf_counter() - start) / passes)
    with ThreadPoolExecutor() as threads:
        start, all_passes = time.perf_counter(), list(threads.map(lambda server: server.work(BUSY_SECONDS), pair))
    shares = [100 * n * each / (time.perf_counter() - start) for n, each in zip(all_passes, each_pass, strict=True)]
    yield from ({"both busy: its share, %": share, "lost, %": 100 - sum(shares)} for share in shares)


def report() -> bool:
    """Prints the table, and says whether each program always gave the same answer."""
    llama = importlib.util.find_spec("gguf") and shutil.which("llama-server", path=os.environ.get("LLAMA_CPP_BIN"))
    if not llama:
        print("\nllama.cpp is skipped. It needs the gguf package, and llama-server on PATH or in LLAMA_CPP_BIN.")
    pairs = [("reads", "reads"), ("writes", "writes"), *[("reads", "llama.cpp")] * bool(llama)]
    seconds_per_byte = 1 / bytes_per_second() + 1 / bytes_per_second(to_host=True)
    leave_free(Device(), FREE)
    rows: dict[str, Row] = {}
    is_sound = True
    for names in pairs:
        with contextlib.ExitStack() as stack:
            pair = [
                LlamaServer(stack, str(llama)) if name == "llama.cpp" else Server(stack, script("turn_taker.py", name))
                for name in names
            ]
            figures = zip(list(in_turn(pair, seconds_per_byte)), list(both_busy(pair)), strict=True)
            for place, (turns, busy) in enumerate(figures):
                rows[row := f"{' and '.join(names)}, the {('first', 'second')[place]}"] = turns | busy
                print(f"turns, {row}: {rows[row]}", file=sys.stderr)
            is_sound &= all(len(server.answers) == 1 for server in pair)
    print_rows("turns", rows)
    return is_sound


if __name__ == "__main__":
    sys.exit(0 if report() else "a program's answers differ")
