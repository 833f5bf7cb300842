"""The server of the ComfyUI checkout that COMFYUI_CHECKOUT names, short of memory, on vramp and on the original.

It needs the GPU to itself. Its models take 17 GiB of disk, and COMFYUI_MODELS may name a folder that keeps them.
"""

import contextlib
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from on_gpu import leaving_only, needs
from support import COMMAND, GIB, IMPORT_PATH, ROOT, environment

sys.path.append(str(ROOT / "benches"))
import turns
from comfyui_server import PAGING, Server, flux_workflow, write_models
from smi import device_memory, watching_device_memory
from spill_processes import script

pytestmark = [
    pytest.mark.skipif(not os.environ.get("COMFYUI_CHECKOUT"), reason="COMFYUI_CHECKOUT is not set"),
    needs("comfy_aimdo"),
]
ACTIVE = "is active in place of comfy-aimdo"
# Neither the text encoder's 9 GiB nor Flux's 7 GiB fit.
USABLE = 5 * GIB
# Room for the kernels and workspaces of cuBLAS and cuDNN, which are loaded late and stay.
SLACK = GIB
PIXELS, STEPS, ENDLESS = 512, 4, 1000
PROMPTS = ["first", "second", "after an interrupt", "after an unload"]
VARIABLES = environment(PYTHONPATH=os.pathsep.join([*IMPORT_PATH, os.environ.get("PYTHONPATH", "")]), VRAMP_WATCH=1)


def image(server, text):
    return server.digest(server.queue(flux_workflow(text, 0, STEPS, PIXELS)))


def disturbed_run(server, seen):
    server.wait_for_start()
    seen.idle = device_memory("used")
    with watching_device_memory() as used:
        seen.images |= {text: image(server, text) for text in PROMPTS[:2]}
    seen.peak = max(used)

    endless = server.queue(flux_workflow("never finished", 0, ENDLESS, PIXELS))
    server.interrupt_sampling(endless, ENDLESS)
    seen.interrupted = server.events(endless)
    seen.images["after an interrupt"] = image(server, "after an interrupt")

    seen.loaded = device_memory("used")
    server.unload_models()
    with contextlib.suppress(RuntimeError):
        server.wait_for("memory came back", lambda: device_memory("used") < seen.idle + SLACK, seconds=10)
    seen.unloaded = device_memory("used")
    seen.images["after an unload"] = image(server, "after an unload")


@pytest.fixture(scope="module")
def folder():
    with tempfile.TemporaryDirectory() as scratch:
        yield os.environ.get("COMFYUI_MODELS") or scratch


@pytest.fixture(scope="module")
def seen(folder):
    flags = [f"--reserve-vram={(device_memory('free') - USABLE) / GIB}"]
    seen = SimpleNamespace(images={})
    with contextlib.ExitStack() as stack:
        original = stack.enter_context(Server(folder, flags, [], VARIABLES))
        ours = stack.enter_context(Server(folder, flags, [COMMAND, "run", "--comfyui", "--"], VARIABLES))
        write_models(folder)
        # They start together but take turns, as one's memory would count against the other's reserve.
        seen.expected = {text: image(original, text) for text in PROMPTS}
        original.stop()
        disturbed_run(ours, seen)
        seen.log, seen.original_log = ours.log(), original.log()
    return seen


def test_one_server_pages_with_vramp_and_the_other_with_the_original(seen):
    assert ACTIVE in seen.log and PAGING in seen.log
    assert ACTIVE not in seen.original_log and PAGING in seen.original_log


@pytest.mark.parametrize("text", PROMPTS)
def test_the_image_is_the_originals(seen, text):
    assert seen.images[text] == seen.expected[text]


def test_each_text_gives_another_image(seen):
    assert len(set(seen.images.values())) == len(PROMPTS)


def test_the_reserve_stays_free(seen):
    assert seen.peak < seen.idle + USABLE + SLACK


def test_the_interrupt_stops_the_sampler(seen):
    assert seen.interrupted["execution_interrupted"]["node_type"] == "KSampler"


def test_unloading_gives_the_memory_back(seen):
    assert seen.unloaded < seen.idle + SLACK < seen.loaded


def test_it_takes_turns_with_a_language_model(folder, seen):
    with contextlib.ExitStack() as stack:
        stack.enter_context(leaving_only(turns.FREE))
        ours = stack.enter_context(Server(folder, [], [COMMAND, "run", "--share", "--comfyui", "--"], VARIABLES))
        other = turns.Server(stack, script("turn_taker.py", "reads"))
        other.work(0)
        for text in PROMPTS[:3]:
            assert image(ours, text) == seen.expected[text] and other.stats()["spilled_bytes"] > GIB
            assert other.work(0) and other.stats()["spilled_bytes"] == 0
        busy = stack.enter_context(ThreadPoolExecutor()).submit(other.work, 6)
        assert image(ours, PROMPTS[3]) == seen.expected[PROMPTS[3]] and busy.result() > 1 and len(other.answers) == 1
