"""The Python side of models. `tests/behaviour` covers the streaming itself."""

import ctypes
import gc
import weakref

import pytest
from support import MIB, raises

import vramp


def host_source(byte, size):
    buffer = ctypes.create_string_buffer(bytes([byte]) * size, size)
    return vramp.HostSource(ctypes.addressof(buffer), buffer)


def last_byte(cuda, model, weight):
    with model.acquired([weight], 0):
        return cuda.read(weight.address + weight.size - 1, 1)[0]


def test_weights_stream_from_memory_and_from_files(cuda, tmp_path):
    (tmp_path / "weights").write_bytes(b"\x09" * 4 * MIB + b"\x08")
    with vramp.Model(64 * MIB, budget=8 * MIB) as model:
        weights = [model.declare(4 * MIB, host_source(byte, 4 * MIB)) for byte in range(4)]
        weights.append(model.declare(4 * MIB, vramp.FileSource(tmp_path / "weights", 1)))
        model.set_order([weight] for weight in weights)
        estimate = model.estimate(link_bytes_per_second=1e9)
        assert estimate.host_bytes == 16 * MIB and estimate.pass_seconds > 12 * MIB / 1e9
        assert model.load() == 0
        assert [last_byte(cuda, model, weight) for weight in weights * 3] == [0, 1, 2, 3, 8] * 3
        assert model.stats().copied_bytes > 2 * model.stats().weight_bytes


def test_a_source_lives_exactly_as_long_as_its_weight_uses_it(cuda):
    model, sources = vramp.Model(MIB), [host_source(byte, 100) for byte in (1, 2)]
    alive = [weakref.ref(source) for source in sources]
    weight = model.declare(100, sources.pop(0))
    assert last_byte(cuda, model, weight) == 1 and alive[0]()
    weight = model.redeclare(weight, 100, sources.pop())
    assert last_byte(cuda, model, weight) == 2 and not alive[0]() and alive[1]()
    del model, weight
    gc.collect()
    assert not alive[1]()


def test_bad_input_is_refused(cuda, tmp_path):
    with vramp.Model(8 * MIB) as model, vramp.Model(MIB) as other:
        weight = model.declare(6 * MIB, host_source(1, 6 * MIB))
        with raises("INVALID_ARGUMENT", "not a weight of this model"):
            other.acquire([weight], 0)
        with raises("FILE", "missing"):
            model.declare(1, vramp.FileSource(tmp_path / "missing"))
        with raises("OUT_OF_ADDRESSES"):
            model.declare(3 * MIB, host_source(1, 3 * MIB))
        with raises("OUT_OF_MEMORY", "smallest that works is 6 MiB"):
            model.estimate(2 * MIB)
        with raises("INVALID_ARGUMENT", "no weight"):
            model.set_order([[weight], []])
        with pytest.raises(TypeError):
            model.declare(1, b"bytes")
        assert last_byte(cuda, model, weight) == 1


def test_a_budget_of_zero_is_too_small_and_not_unlimited(cuda):
    source = ctypes.create_string_buffer(MIB)
    with vramp.Model(64 * MIB) as model:
        model.declare(MIB, vramp.HostSource(ctypes.addressof(source)))
        with raises("OUT_OF_MEMORY", "smallest that works"):
            model.set_budget(0)


def test_a_copied_source_is_free_at_once_and_can_be_read_back(cuda, tmp_path):
    (tmp_path / "weights").write_bytes(b"\x09" * MIB + b"\x08")
    buffer, content = ctypes.create_string_buffer(b"\x07" * MIB, MIB), bytearray(2)
    with vramp.Model("8M") as model:
        sources = vramp.HostSource(ctypes.addressof(buffer), copy=True), vramp.FileSource(tmp_path / "weights", 1, True)
        weights = [model.declare("1M", source) for source in sources]
        ctypes.memset(buffer, 0, MIB)
        (tmp_path / "weights").write_bytes(b"")
        assert [last_byte(cuda, model, weight) for weight in weights] == [7, 8]
        model.read(weights[1], content, offset=MIB - 2)
        assert content == b"\x09\x08"


def test_removing_a_weight_lets_go_of_its_source(cuda):
    with vramp.Model(MIB) as model:
        source = host_source(1, 100)
        weight, alive = model.declare(100, source), weakref.ref(source)
        del source
        model.undeclare(weight)
        assert not alive() and model.stats().weights == 0


def test_every_size_can_be_text(cuda):
    with vramp.Region("8M", page_size="2 MiB") as region, vramp.ScratchBuffer("1g") as scratch:
        with region.pinned("2M", "1.5M"):
            assert region.view("2M", "1.5M").size == 3 * MIB // 2
        assert (region.size, scratch.capacity, scratch.grow("3M")) == (8 * MIB, 1024 * MIB, scratch.grow(3 * MIB))
    with vramp.HostBuffer("4M", prewarm="1M") as buffer:
        buffer.resize("2M")
        assert len(buffer.view("1M")) == MIB
    for text, message in (("6", "did you mean 6G"), ("50%", "is a share"), ("6 GiB!", "unknown unit")):
        with raises("INVALID_ARGUMENT", f"`budget`: .*{message}"):
            vramp.Model(MIB, budget=text)
