"""Models on the meta device, with their weights in safetensors files."""

import json
import os

import pytest
import torch
from small_models import Mixed, fingerprint, offload, same, same_state, tokens
from support import raises

import vramp.torch

save_file = pytest.importorskip("safetensors.torch").save_file


@pytest.fixture
def original():
    return Mixed()


@pytest.fixture
def state(original):
    # Only one name of a tied weight is saved, and here it is not the first.
    return {key: value.clone() for key, value in original.state_dict().items() if key != "embed.weight"}


@pytest.fixture
def path(tmp_path, state):
    save_file(state, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def empty():
    with vramp.torch.meta_parameters():
        return Mixed()


def assert_same_model(model, original, device):
    x = tokens(device)
    assert same(model(x), original.to(device)(x)) and same_state(model.state_dict(), original.state_dict())


def assert_refused(model, code, message, **options):
    before = fingerprint(model)
    with raises(code, message):
        offload(model, **options)
    assert fingerprint(model) == before


def test_one_file_or_its_folder(device, original, path):
    save_file({"other": torch.ones(1)}, path.with_name("model.fp16.safetensors"))
    for weights in (path, str(path.parent)):
        assert_same_model(offload(empty(), weights=weights), original, device)


def test_shards_with_an_index(device, original, state, tmp_path):
    files = {key: f"part-{number % 3}.safetensors" for number, key in enumerate(state)}
    for name in set(files.values()):
        save_file({key: state[key] for key in state if files[key] == name}, tmp_path / name)
    assert_refused(empty(), "FILE", "name one of part-0", weights=tmp_path)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": files}))
    for weights in (index, tmp_path):
        assert_same_model(offload(empty(), weights=weights), original, device)
    (tmp_path / "part-1.safetensors").unlink()
    assert_refused(empty(), "FILE", "part-1.safetensors: No such file", weights=index)
    index.write_text(json.dumps({"weight_map": {"shift": "../part-0.safetensors"}}))
    assert_refused(empty(), "FILE", "beside the index", weights=index)


def test_streamed_weights_come_straight_from_the_file(fake, path):
    offload(empty(), weights=path)
    assert [type(weight.source) for weight in fake.stores[0].weights] == [vramp.FileSource] * 4


def test_writes_and_restoring_leave_the_file_alone(device, original, path):
    content, model = path.read_bytes(), offload(empty(), weights=path)
    for each in (model, original):
        each.hidden.weight.data.add_(1)
        each.state_dict()["conv.weight"].add_(1)
    assert_same_model(model, original, device)
    assert_same_model(vramp.torch.restore(model), original, "cpu")
    assert path.read_bytes() == content


def test_renamed_keys(device, original, state, path):
    save_file({f"net.{key}": value for key, value in state.items()}, path)
    assert_refused(empty(), "INVALID_ARGUMENT", "the file `net.*rename=", weights=path)
    assert_same_model(offload(empty(), weights=path, rename="net.{}".format), original, device)


def test_another_dtype_is_converted_with_a_warning(device, original, path):
    with pytest.warns(RuntimeWarning, match="copied into host memory"):
        model = offload(empty().bfloat16(), weights=path)
    assert_same_model(model, original.bfloat16(), device)


def test_a_meta_buffer_that_the_file_lacks(device, path):
    with torch.device("meta"):
        model = Mixed()
    assert_refused(model, "INVALID_ARGUMENT", "`scale` is on the meta device.*meta_parameters", weights=path)


@pytest.mark.parametrize(
    "value, code, message",
    [
        (None, "INVALID_ARGUMENT", "`hidden.weight` is on the meta device and not in"),
        (torch.ones(32, 33), "INVALID_ARGUMENT", r"has \(32, 33\)"),
        (torch.ones(32, 32, dtype=torch.int8), "UNSUPPORTED", "int8, which cannot be converted"),
    ],
)
def test_a_tensor_that_does_not_match(device, state, path, value, code, message):
    save_file({key: each for key, each in (state | {"hidden.weight": value}).items() if each is not None}, path)
    assert_refused(empty(), code, message, weights=path)


def with_header(header):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(8)


@pytest.mark.parametrize(
    "content, message",
    [
        (b"", "pass the end"),
        (b"version https://git-lfs", "over the limit"),
        (with_header(b"{"), "not safetensors"),
        (with_header(b"[" * 100_000), "not safetensors"),
        (with_header([]), "not a JSON object"),
        (with_header({"a": {"dtype": "F32", "shape": [-1], "data_offsets": [4, 0]}}), "malformed"),
        (with_header({"a": {"dtype": "F4", "shape": [2], "data_offsets": [0, 1]}}), "type F4"),
        (with_header({"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 4]}}), "wrong for F32"),
        (with_header({"a": {"dtype": "F32", "shape": [3], "data_offsets": [0, 12]}}), "offset 70 passes the end"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_named(path, content, message):
    path.write_bytes(content)
    assert_refused(empty(), "FILE", f"model.safetensors: .*{message}", weights=path)


def test_a_file_cut_short_is_never_mapped(fake, path):
    model = offload(empty(), weights=path)
    os.truncate(path, 100)
    before = fingerprint(model)
    for use in (model.state_dict, lambda: vramp.torch.restore(model)):
        with raises("FILE", "has changed"):
            use()
    assert fingerprint(model) == before
