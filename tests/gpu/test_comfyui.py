"""vramp's `comfy_aimdo` beside the original, and under the ComfyUI checkout that COMFYUI_CHECKOUT names."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from aimdo_transcripts import check_against_the_original
from on_gpu import program, result
from support import COMMAND, COMPAT, LIBRARY, MIB, ROOT

needs_comfyui = pytest.mark.skipif(not os.environ.get("COMFYUI_CHECKOUT"), reason="COMFYUI_CHECKOUT is not set")
ORDINARY = ["plain", "forced_eviction", "with_a_lora", "two_models", "after_an_interrupt"]
IN_GRAPHS = ["in_a_malloc_graph", "with_captured_blocks"]
# A model has 0.85 GiB. Paging needs nearly that much to keep a whole block resident for its capture.
TIGHT, NEARLY_ENOUGH = 640 * MIB, 1216 * MIB
PATH = os.pathsep.join([str(ROOT / "benches"), os.environ.get("PYTHONPATH", "")])
PRELOADED = [COMMAND, "run", "--comfyui", "--"]
WAYS = {
    "everything fits": (PRELOADED, (0, 0)),
    "paging": (PRELOADED, (TIGHT, NEARLY_ENOUGH)),
    "paging, not preloaded": ([], (TIGHT, NEARLY_ENOUGH)),
}


def test_scripts_get_the_originals_answers():
    check_against_the_original(PRELOADED)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")

    def run(launcher, mode, scenarios, **variables):
        variables |= {
            "PYTHONPATH": os.pathsep.join([str(COMPAT), PATH]),
            "VRAMP_LIBRARY": LIBRARY,
            "OMP_NUM_THREADS": 2,
        }
        return result([*launcher, *program("comfyui_scenarios", folder, mode, *scenarios)], **variables)

    run([], "write", [], VRAMP_MODE="off")
    with ThreadPoolExecutor(2 * len(WAYS) + 1) as threads:
        futures = {"off": threads.submit(run, [], "off", ORDINARY, VRAMP_MODE="off")}
        for way, (launcher, limits) in WAYS.items():
            for scenarios, usable in zip((ORDINARY, IN_GRAPHS), limits):
                future = threads.submit(run, launcher, usable, scenarios)
                futures |= {(way, scenario): future for scenario in scenarios}
        yield futures


def digests(future, scenario):
    if isinstance(found := future.result()[scenario], str):
        pytest.fail(found, pytrace=False)
    return found


@needs_comfyui
@pytest.mark.parametrize("scenario", ORDINARY + IN_GRAPHS)
@pytest.mark.parametrize("way", WAYS)
def test_the_images_are_those_with_paging_off(runs, way, scenario):
    found = digests(runs[way, scenario], scenario)
    if scenario in ("with_a_lora", "two_models"):
        assert found == digests(runs["off"], scenario) and len(set(found)) == 2
    else:
        assert set(found) == set(digests(runs["off"], "plain")[:1])
    # What stays is cuBLAS's, for each stream that has used it.
    assert runs[way, scenario].result()[f"MiB in use after {scenario}"] < 200
