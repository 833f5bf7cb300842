"""Models on the meta device, with their weights in safetensors files."""

import json

import pytest
import torch
from small_models import Mixed, fingerprint, is_streamed, offload, same, same_state, tokens
from support import raises, required

import vramp.torch

save_file = required("safetensors.torch").save_file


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
    assert_refused(empty(), "FILE", "several checkpoints.*: part-0", weights=tmp_path)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": files}))
    for weights in (index, tmp_path):
        assert_same_model(offload(empty(), weights=weights), original, device)
    (tmp_path / "part-1.safetensors").unlink()
    assert_refused(empty(), "FILE", "part-1.safetensors: No such file", weights=index)
    index.write_text(json.dumps({"weight_map": {"shift": "../part-0.safetensors"}}))
    assert_refused(empty(), "FILE", "beside the index", weights=index)


@pytest.mark.parametrize("index", ["model.fp16.safetensors.index.json", "model.safetensors.index.fp16.json"])
def test_a_sharded_variant_is_used_only_if_it_is_alone(device, original, state, path, index):
    other, shard = Mixed(), "model.fp16-00001-of-00002.safetensors"
    save_file({key: other.state_dict()[key].clone() for key in state}, path.with_name(shard))
    save_file({}, path.with_name("model.fp16-00002-of-00002.safetensors"))
    path.with_name(index).write_text(json.dumps({"weight_map": dict.fromkeys(state, shard)}))
    assert_same_model(offload(empty(), weights=path.parent), original, device)
    path.unlink()
    assert_same_model(offload(empty(), weights=path.parent), other, device)


@pytest.mark.parametrize("name", ["", "..", "a\0", "\ud800", "a" * 300, 7], ids=lambda name: ascii(name)[:9])
def test_an_index_that_names_no_file(tmp_path, name):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"shift": name}}))
    assert_refused(empty(), "FILE", "beside the index|too long", weights=tmp_path)


def test_a_file_beside_an_index_of_its_own_name_is_ambiguous(state, path):
    path.with_name("model.safetensors.index.json").write_text(json.dumps({"weight_map": {}}))
    assert_refused(empty(), "FILE", "model.safetensors.index.json, model.safetensors ", weights=path.parent)


def test_a_path_as_people_type_it(device, original, path, monkeypatch):
    monkeypatch.setenv("HOME", str(path.parent))
    assert_same_model(offload(empty(), weights="~/model.safetensors"), original, device)
    assert_refused(empty(), "FILE", "folder on this machine", weights="distilbert/distilgpt2")
    with pytest.raises(TypeError, match="`weights` must be a path, not list"):
        offload(empty(), weights=[path])


def test_a_meta_tensor_has_no_value_to_keep(path):
    assert_refused(empty(), "INVALID_ARGUMENT", "no value to keep", weights=path, rename=lambda name: None)


def test_a_path_that_is_too_long(tmp_path):
    assert_refused(empty(), "FILE", "too long", weights=tmp_path / ("a" * 300))


def test_a_buffer_that_is_never_saved_ignores_the_file(device, original, state, path):
    for scale in (torch.zeros(32), torch.zeros(5, dtype=torch.bool)):
        save_file(state | {"scale": scale}, path)
        assert_same_model(offload(empty(), weights=path), original, device)


@pytest.mark.parametrize(
    "name, shape, lacked, reason",
    [
        ("F6_E2M3", [4], None, "unknown"),
        ("F4", [8, 1], None, "in pairs"),
        ("F4", [], None, "in pairs"),
        ("F8_E8M0", [4], "F8_E8M0", "this PyTorch has no `float8_e8m0fnu`"),
    ],
)
def test_a_type_that_cannot_be_held_matters_only_if_the_model_has_the_key(
    device, path, monkeypatch, name, shape, lacked, reason
):
    monkeypatch.delitem(vramp.torch._checkpoint.DTYPES, lacked, raising=False)
    header = {"weight": {"dtype": "F32", "shape": [1, 1], "data_offsets": [0, 4]}}
    path.write_bytes(with_header(header | {"bias": {"dtype": name, "shape": shape, "data_offsets": [4, 8]}}))
    assert offload(torch.nn.Linear(1, 1, bias=False), weights=path).weight.item() == 0
    message = f"`bias` in .*model.safetensors has the type {name}, .*{reason}"
    assert_refused(torch.nn.Linear(1, 1), "UNSUPPORTED", message, weights=path)


class Packed(torch.nn.Module):
    """One tensor that is streamed and one that is not."""

    def __init__(self, dtype):
        super().__init__()
        self.large = torch.nn.Parameter(torch.empty(64, 130, dtype=dtype, device="meta"), requires_grad=False)
        self.register_buffer("small", torch.empty(3, dtype=dtype, device="meta"))

    def forward(self):
        return torch.cat([tensor.view(torch.uint8).flatten() for tensor in (self.large, self.small)])


@pytest.mark.parametrize("name", ["float8_e8m0fnu", "float4_e2m1fn_x2", "float8_e4m3fnuz", "float8_e5m2fnuz"])
def test_a_narrow_float_arrives_as_it_was_saved_and_is_never_converted(device, path, name):
    dtype = getattr(torch, name, None) or pytest.skip(f"this PyTorch has no {name}")
    content = torch.randint(256, (64 * 130 + 3,), dtype=torch.uint8)
    save_file({"large": content[:-3].view(64, 130).view(dtype), "small": content[-3:].clone().view(dtype)}, path)
    model = offload(Packed(dtype), weights=path)
    assert is_streamed(model.large) and (model.large.dtype, model.large.shape) == (dtype, (64, 130))
    assert same(model(), content)
    assert same(model.state_dict()["large"].view(torch.uint8).flatten(), content[:-3])
    for other in (torch.float16, torch.float8_e4m3fn):
        assert_refused(Packed(other), "UNSUPPORTED", f"{name}, which cannot be converted", weights=path)


def test_a_file_replaced_after_its_header_was_read(device, state, path, monkeypatch):
    model, declare = empty(), vramp.Model.declare

    def replace_then_declare(store, size, source):
        if store.stats().weights == 3:
            save_file(state | {"a": torch.ones(9)}, path.with_name("new"))
            path.with_name("new").replace(path)
        return declare(store, size, source)

    monkeypatch.setattr(vramp.Model, "declare", replace_then_declare)
    # Reading a small tensor afterwards would notice the change.
    del model.norm, model.conv.bias
    assert_refused(model, "FILE", "has changed", weights=path)


def test_streamed_weights_come_straight_from_the_file(device, path):
    model = offload(empty(), weights=path)
    assert model.state_dict() and vramp.torch.estimate(model).host_bytes == 0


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
    assert_refused(empty(), "INVALID_ARGUMENT", "has `net.*to spare.*rename=", weights=path)
    assert_same_model(offload(empty(), weights=path, rename="net.{}".format), original, device)


def test_another_dtype_is_converted_with_a_warning(device, original, path):
    with pytest.warns(RuntimeWarning, match="copied into host memory"):
        model = offload(empty().bfloat16(), weights=path)
    assert_same_model(model, original.bfloat16(), device)


def test_a_meta_buffer_that_the_file_lacks(device, path):
    with torch.device("meta"):
        model = Mixed()
    assert_refused(model, "INVALID_ARGUMENT", "lacks `scale`.*meta_parameters", weights=path)


@pytest.mark.parametrize(
    "value, code, message",
    [
        (None, "INVALID_ARGUMENT", "lacks `hidden.weight`"),
        (torch.ones(32, 33), "INVALID_ARGUMENT", r"has \(32, 33\)"),
        (torch.ones(32, 32, dtype=torch.int8), "UNSUPPORTED", "int8, which cannot be converted"),
    ],
)
def test_a_tensor_that_does_not_match(device, state, path, value, code, message):
    save_file({key: each for key, each in (state | {"hidden.weight": value}).items() if each is not None}, path)
    assert_refused(empty(), code, message, weights=path)


def bytes_at(begin, end):
    return {"dtype": "U8", "shape": [end - begin], "data_offsets": [begin, end]}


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
        (with_header({"a": {"dtype": "F4", "shape": [2], "data_offsets": [4, 0]}}), "malformed"),
        (with_header({"a": bytes_at(0, 8), "b": bytes_at(4, 8)}), "`b` starts at offset .* should start at"),
        (with_header({"a": bytes_at(0, 2), "b": bytes_at(4, 8)}), "`b` starts at offset .* should start at"),
        (with_header({"a": bytes_at(0, 7)}), "tensors end at offset 75, but the file at 76"),
        (with_header({"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 4]}}), "wrong for F32"),
        (with_header({"a": {"dtype": "F4", "shape": [8], "data_offsets": [0, 8]}}), "wrong for F4"),
        (with_header({"a": {"dtype": "F32", "shape": [3], "data_offsets": [0, 12]}}), "offset 70 passes the end"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_named(path, content, message):
    path.write_bytes(content)
    assert_refused(empty(), "FILE", f"model.safetensors: .*{message}", weights=path)


@pytest.mark.parametrize("key", ["hidden.weight", "hidden.bias", "shift"])
def test_a_tensor_that_the_file_lacks_keeps_its_value_only_on_request(device, original, state, path, key):
    save_file({name: value for name, value in state.items() if name != key}, path)
    model = Mixed()
    assert_refused(model, "INVALID_ARGUMENT", f"lacks `{key}`.*`from_pretrained`", weights=path)
    original.state_dict()[key].copy_(model.state_dict()[key])
    assert_same_model(offload(model, weights=path, rename=lambda name: None if name == key else name), original, device)


def test_tied_names_must_agree_in_the_file(device, original, state, path):
    save_file(state | {"embed.weight": state["head.weight"].clone()}, path)
    assert_same_model(offload(empty(), weights=path), original, device)
    other = state["head.weight"].clone()
    other[-1, -1] += 1
    save_file(state | {"embed.weight": other}, path)
    assert_refused(empty(), "INVALID_ARGUMENT", "`embed.weight`, `head.weight` are tied", weights=path)


def test_two_parameters_with_one_key_stay_apart(device, path):
    save_file({"weight": torch.ones(32, 32)}, path)
    model = torch.nn.ParameterList([torch.zeros(32, 32), torch.zeros(32, 32)])
    offload(model, weights=path, rename=lambda name: "weight")
    model.state_dict()["0"].add_(1)
    assert [value.mean().item() for value in (*model, *model.state_dict().values())] == [2, 1, 2, 1]
