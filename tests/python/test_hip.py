"""What only HIP has: its own calls, its last error, and finding the runtime that a program brings."""

import ctypes
import functools
import inspect
import os
import struct

import cuda_driver as cu
import pytest
import support
from support import COMMAND, COMPAT, HIP_SIMULATOR, LIBRARY, MIB, output, python, run, simulated

import vramp


def on_hip(*options):
    """Runs the test in a new process under `vramp run`, with the simulated runtime as its argument."""

    def decorate(test):
        @functools.wraps(test)
        def in_child():
            source = f"""
                import hip_runtime, test_hip
                hip = hip_runtime.Runtime()
                test_hip.{test.__name__}.__wrapped__(hip)
                print(hip.simulator["violations"])
            """
            assert output(*simulated("--driver", "hip", *options, size="1G,1G"), *python(source)) == "0\n"

        in_child.__signature__ = inspect.Signature()
        return in_child

    return decorate


@on_hip("--max-vram", "64M")
def test_the_cap_holds_for_every_way_of_allocating(hip):
    def volume(size):
        pitched = ctypes.create_string_buffer(32)
        hip.hipMalloc3D(pitched, cu.Extent(4096, 16, size // 65536))
        return struct.unpack_from("Q", pitched)[0]

    ways = [
        hip.hipMalloc,
        lambda size: hip.hipMallocAsync(size, 0),
        lambda size: hip.hipExtMallocWithFlags(size, 1),
        lambda size: hip.hipMallocPitch(4096, size // 4096)[0],
        volume,
    ]
    assert hip.hipMemGetInfo()[1] == hip.total_in_properties(0) == 64 * MIB
    for allocate in ways:
        pointer = allocate(40 * MIB)
        assert vramp.stats().held_bytes >= 40 * MIB
        with pytest.raises(cu.CudaError, match="returned 2"):
            allocate(40 * MIB)
        hip.hipFree(pointer)
    vramp.trim()
    assert vramp.stats().held_bytes == hip.simulator["used_bytes:0"] == 0


@on_hip("--max-vram", "64M")
def test_the_last_error_is_the_programs_and_never_vramps(hip):
    vramp.ScratchBuffer(MIB)
    hip.simulator["fail:hipMemMap"] = 1
    hip.hipFree(hip.hipMalloc(8 * MIB))
    assert (hip.simulator["injected"], hip.status.hipGetLastError()) == (1, cu.SUCCESS)
    assert hip.status.hipMalloc(65 * MIB) == hip.status.hipGetLastError() == cu.OUT_OF_MEMORY


@on_hip()
def test_pointer_queries_describe_the_block_in_hips_widths(hip):
    first, second, region = hip.hipMalloc(1000), hip.hipMalloc(3000), vramp.Region(MIB, device=1)
    assert hip.attribute(second + 8, cu.POINTER_RANGE_START) == struct.pack("Q", second)
    assert hip.attribute(second + 8, cu.POINTER_RANGE_SIZE) == struct.pack("I", 3000) + b"\xee" * 4
    assert hip.attribute(region.base, cu.POINTER_IS_MANAGED) == b"\0" + b"\xee" * 7
    assert hip.describe(region.base + 8) == (cu.DEVICE_MEMORY, 1, region.base + 8)
    hip.hipFree(first)
    assert (hip.describe(first)[0], hip.hipGetDevice()) == (0, 0)


@on_hip()
def test_peer_access_reaches_mapped_memory(hip):
    earlier = hip.hipMalloc(4 * MIB)
    hip.hipSetDevice(1)
    hip.hipDeviceEnablePeerAccess(0, 0)
    hip.hipMemsetD32Async(earlier, 0x07070707, 1, 0)
    assert hip.read(earlier, 4) == b"\x07" * 4
    hip.hipDeviceDisablePeerAccess(0)


@on_hip()
def test_a_reset_frees_everything_and_the_device_goes_on(hip):
    hip.hipMalloc(4 * MIB), hip.hipFreeAsync(hip.hipMallocAsync(4 * MIB, 0), 0)
    hip.hipDeviceReset()
    assert vramp.stats().held_bytes == hip.simulator["mappings"] == 0
    region = vramp.Region(MIB)
    assert region.fault(0, MIB)
    vramp.upload(region.base, b"after")
    assert hip.read(region.base, 5) == b"after"
    hip.hipMallocAsync(MIB, 0)
    assert hip.hipMemPoolGetAttribute(hip.hipDeviceGetDefaultMemPool(0), cu.POOL_USED) == MIB


def test_sharing_with_another_process_is_refused_with_advice():
    source = "import hip_runtime; hip = hip_runtime.Runtime(); print(hip.status.hipIpcGetMemHandle(hip.hipMalloc(9)))"
    result = run(*simulated("--driver", "hip"), *python(source))
    assert result.stdout == f"{cu.NOT_SUPPORTED}\n" and "use --mode count" in result.stderr


PAGING = """
    import hip_runtime, vramp
    from comfy_aimdo import control, model_vbar
    assert control.init({implementation!r}) and control.init_devices([0])
    hip = hip_runtime.Runtime()
    weight = model_vbar.ModelVBAR(64 << 20, 0).alloc(4 << 20)
    assert model_vbar.vbar_fault(weight)
    hip.write(weight[1], b"weight")
    hip.hipMalloc(1)
    print(control.detect_vendor(), hip.read(weight[1], 6), vramp.stats().plain_allocations)
"""


def import_path(*folders):
    return os.pathsep.join([*map(str, folders), *support.IMPORT_PATH, str(COMPAT)])


@pytest.mark.parametrize("implementation", ["rocm", None])
@pytest.mark.parametrize("start", [[], [COMMAND, "run", "--"]], ids=["loaded", "run"])
def test_comfy_aimdo_takes_the_runtime_that_pytorch_brings(implementation, start, tmp_path):
    support.as_driver(HIP_SIMULATOR, tmp_path / "torch" / "lib")
    (tmp_path / "torch" / "__init__.py").write_text("raise ImportError")
    (tmp_path / "torch" / "version.py").write_text("cuda = None\nhip = '7.1'\n")
    source = PAGING.format(implementation=implementation)
    printed = output(*start, *python(source), PYTHONPATH=import_path(tmp_path), VRAMP_LIBRARY=LIBRARY)
    assert printed == "rocm b'weight' 1\n"


def test_a_runtime_that_is_loaded_already_is_found(tmp_path):
    load = f"    import ctypes; ctypes.CDLL({str(support.as_driver(HIP_SIMULATOR, tmp_path))!r})"
    source = load + PAGING.format(implementation="rocm")
    assert output(*python(source), PYTHONPATH=import_path(), VRAMP_LIBRARY=LIBRARY).endswith(" b'weight' 1\n")


def test_a_program_that_loads_its_own_runtime_is_capped(tmp_path):
    runtime = support.as_driver(HIP_SIMULATOR, tmp_path)
    source = (
        f"import ctypes, hip_runtime; ctypes.CDLL({str(runtime)!r}); print(hip_runtime.Runtime().hipMemGetInfo()[1])"
    )
    assert int(output(COMMAND, "run", "--max-vram", "64M", "--driver", runtime, "--", *python(source))) == 64 * MIB
    unnamed = run(COMMAND, "run", "--max-vram", "64M", "--", *python(source))
    if support.WINDOWS:
        assert "VRAMP_DRIVER" in unnamed.stderr and int(unnamed.stdout) > 64 * MIB
    else:
        assert (int(unnamed.stdout), unnamed.stderr) == (64 * MIB, "")


@on_hip()
def test_pages_are_made_and_counted_on_the_device_that_they_are_for(hip):
    used = lambda: [hip.simulator[f"used_bytes:{device}"] for device in (0, 1)]  # noqa: E731
    region = vramp.Region(32 * MIB, device=1)
    region.fault(0, 32 * MIB)
    assert used() == [0, 32 * MIB]
    hip.hipMemCreate(2 * MIB, cu.allocation_properties(device=1), 0)
    assert used() == [vramp.stats(device).held_bytes for device in (0, 1)] == [2 * MIB, 32 * MIB]


def test_a_wrong_driver_is_named():
    refused = run(COMMAND, "run", "--driver", "metal", "--", "true")
    assert refused.returncode == 2 and "is not cuda, hip or the path of a library" in refused.stderr
    told = run(COMMAND, "run", "--driver", LIBRARY, "--", *python("print('ran')"))
    assert told.stdout == "ran\n" and "neither a CUDA driver nor a HIP runtime" in told.stderr
