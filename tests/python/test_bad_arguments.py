"""Every parameter of every C function answers a bad value with a named error and a message, and changes nothing."""

import ctypes
import functools
import math
import re
from ctypes import c_size_t, c_uint8, c_uint64, c_void_p, sizeof
from operator import attrgetter
from types import SimpleNamespace

import pytest
from support import LIBRARY, MIB, output, python, simulated
from test_abi import FUNCTIONS

import vramp
from vramp import _abi, _library, _stats

SIZE = 8 * MIB
HUGE = 2**64 - 1
UNTOUCHED = 0x5A
KINDS = ("region", "scratch", "graph", "model", "file", "host_buffer", "listener")
HOST_BYTES = ctypes.create_string_buffer(MIB)
ON_DROP = _abi.OnDropFunction(lambda *_: None)


def parameter(good, **others):
    """`others` maps an outcome to the values that give it. A function among the values is applied to the objects."""
    return SimpleNamespace(good=good, others=[(code, value) for code, values in others.items() for value in values])


def handle(kind):
    own = attrgetter(kind)
    foreign = [attrgetter(other) for other in (*KINDS, "stream") if other != kind]
    made_up = [1, 63, 0xDEAD_BEC0, HUGE, lambda objects: own(objects) + 1, lambda objects: own(objects) + 2**32]
    return parameter(own, INVALID_HANDLE=[None, attrgetter(f"stale_{kind}"), *foreign, *made_up])


def fresh(kind):
    return lambda _: (kind * 4).from_buffer_copy(bytes([UNTOUCHED]) * 4 * sizeof(kind))


def required(kind):
    return parameter(fresh(kind), INVALID_ARGUMENT=[None])


def optional(kind):
    return parameter(fresh(kind), OK=[None])


def sized(struct, struct_size=None, tail=0, **fields):
    """A struct followed by the first field of a later version."""
    size = sizeof(struct) if struct_size is None else struct_size
    content = bytes(struct(struct_size=size, **fields)) + bytes(c_uint64(tail))
    return lambda _: ctypes.pointer(struct.from_buffer(bytearray(content)))


def wrong_sizes(struct):
    return [sized(struct, size) for size in (0, 8, sizeof(struct) - 1, 1 << 20, HUGE)]


def statistics(public):
    struct = _stats.STRUCTS[public]
    return parameter(sized(struct), INVALID_ARGUMENT=[None, *wrong_sizes(struct)])


def from_the_future(struct):
    return sized(struct, sizeof(struct) + 8, tail=1)


REGION, SCRATCH, GRAPH, MODEL, FILE, HOST_BUFFER, LISTENER = map(handle, KINDS)
NO_SUCH_DEVICES = [-1, 2, 64, 2**31 - 1, -(2**31)]
DEVICE = parameter(0, INVALID_ARGUMENT=NO_SUCH_DEVICES, NO_CONTEXT=[1])
RESERVATION = parameter(SIZE, INVALID_ARGUMENT=[0], LIMIT_EXCEEDED=[2**63, HUGE])
# Only the driver can tell that a stream is not one, so that has a test and a process of its own.
STREAM = parameter(attrgetter("stream"), OK=[None, 1, 2])
ANY_AMOUNT = parameter(MIB, OK=[0, 2**63, HUGE])
OFFSET = parameter(0, INVALID_ARGUMENT=[SIZE, SIZE - MIB + 1, HUGE - MIB + 1, HUGE])
LENGTH = parameter(MIB, INVALID_ARGUMENT=[0, SIZE + 1, HUGE])
BAD_AMOUNTS = [b"", b"lots", b"-1G", b"101%", b"99999999999999999999G", b"\xff"]
BAD_SETTING_LISTS = [
    (ctypes.c_char_p * 3)(b"headroom=64M", entry)
    for entry in (b"", b"max_vram", b"max_vram=lots", b"max_vran=1G", b"mode=off", b"max_vram=9=1G", b"\xff")
]
SOURCE = parameter(
    sized(_abi.Source, host=ctypes.addressof(HOST_BYTES)),
    INVALID_ARGUMENT=[
        None,
        *wrong_sizes(_abi.Source),
        sized(_abi.Source),
        sized(_abi.Source, host=8, path=b"both"),
        sized(_abi.Source, host=8, flags=4),
    ],
    FILE=[sized(_abi.Source, path=b"/no/such/file")],
    UNSUPPORTED=[from_the_future(_abi.Source)],
)
WEIGHT_SIZE = parameter(MIB, INVALID_ARGUMENT=[0, HUGE], OUT_OF_ADDRESSES=[SIZE + 1])
WEIGHT_OFFSET = parameter(_abi.ANY_OFFSET, INVALID_ARGUMENT=[0, SIZE, HUGE - 1], OK=[4 * MIB + 1])
# A model has two weights, and the first is acquired.
WEIGHTS = parameter((c_size_t * 1)(0), INVALID_ARGUMENT=[None, (c_size_t * 1)(2), (c_size_t * 1)(HUGE)])
WEIGHT = parameter(1, INVALID_ARGUMENT=[2, HUGE], OK=[0])
STEP = {"model": MODEL, "weights": WEIGHTS, "count": parameter(1, LIMIT_EXCEEDED=[HUGE], OK=[0]), "stream": STREAM}
BUDGET = parameter(0, OUT_OF_MEMORY=[1], OK=[SIZE, HUGE])
FIGURE = parameter(0.0, INVALID_ARGUMENT=[-1.0, float("nan"), float("inf")], OK=[1e-300, 1e300])
ON_DEVICE = parameter(attrgetter("base"), INVALID_ARGUMENT=[0, HUGE])
ON_HOST = parameter(ctypes.addressof(HOST_BYTES), INVALID_ARGUMENT=[None, HUGE])
COPY_SIZE = parameter(100, INVALID_ARGUMENT=[HUGE], OK=[0])
DESCRIPTOR = parameter(attrgetter("descriptor"), FILE=[-1, 2**30, 2**40])
IN_FILE = parameter(0, FILE=[2**63, HUGE])
MODEL_OPTIONS = parameter(
    sized(_abi.ModelOptions),
    INVALID_ARGUMENT=wrong_sizes(_abi.ModelOptions),
    UNSUPPORTED=[from_the_future(_abi.ModelOptions)],
    OK=[None],
)


@functools.cache
def numbers(*values):
    """The cache keeps it alive, since `sized` copies only its address."""
    return (c_size_t * len(values))(*values)


def problem(**changes):
    weights = {"weight_count": 2, "offsets": numbers(0, MIB), "sizes": numbers(MIB, MIB), "page_size": MIB}
    rest = {"order": numbers(0, 1), "step_count": 2, "budget": SIZE, "link_bytes_per_second": 1e9}
    return sized(_abi.Problem, **weights | rest | changes)


NAME = parameter(b"name", INVALID_ARGUMENT=[None, b"\xff"], LIMIT_EXCEEDED=[b"n" * 257], OK=[b""])
CASES = {
    "vramp_region_set_name": {"region": REGION, "name": NAME},
    "vramp_model_set_name": {"model": MODEL, "name": NAME},
    "vramp_plan": {
        "problem": parameter(
            problem(),
            INVALID_ARGUMENT=[
                None,
                *wrong_sizes(_abi.Problem),
                *(problem(page_size=size) for size in (0, HUGE)),
                *(problem(**{name: None}) for name in ("offsets", "sizes", "order")),
                *(problem(link_bytes_per_second=speed) for speed in (0.0, float("nan"))),
                problem(compute_seconds=-1.0),
                problem(order=numbers(0, 2)),
                problem(offsets=numbers(0, MIB - 1)),
                problem(sizes=numbers(MIB, 0)),
            ],
            LIMIT_EXCEEDED=[problem(weight_count=HUGE), problem(step_count=HUGE), problem(sizes=numbers(MIB, HUGE))],
            OUT_OF_MEMORY=[problem(budget=MIB - 1)],
            UNSUPPORTED=[from_the_future(_abi.Problem)],
            OK=[problem(budget=HUGE), problem(step_count=0), problem(step_count=0, weight_count=0)],
        ),
        "pages": optional(ctypes.c_int64),
        "page_count": parameter(2, INVALID_ARGUMENT=[0, 1], LIMIT_EXCEEDED=[HUGE]),
        "estimate": statistics(vramp.Estimate),
    },
    "vramp_descriptor_write": {"descriptor": DESCRIPTOR, "offset": IN_FILE, "size": COPY_SIZE, "from": ON_HOST},
    "vramp_compare": {
        "address": ON_DEVICE,
        "host": ON_HOST,
        "size": COPY_SIZE,
        "stream": STREAM,
        "equal": required(ctypes.c_bool),
    },
    "vramp_descriptor_read": {"descriptor": DESCRIPTOR, "offset": IN_FILE, "size": COPY_SIZE, "to": ON_HOST},
    "vramp_descriptor_upload": {
        "descriptor": DESCRIPTOR,
        "offset": IN_FILE,
        "size": COPY_SIZE,
        "to": ON_DEVICE,
        "stream": STREAM,
    },
    "vramp_descriptor_download": {
        "descriptor": DESCRIPTOR,
        "offset": IN_FILE,
        "size": COPY_SIZE,
        "from": ON_DEVICE,
        "stream": STREAM,
    },
    "vramp_release_staging": {},
    "vramp_host_buffer_create": {
        "capacity": RESERVATION,
        "prewarm": ANY_AMOUNT,
        "host_buffer": required(c_void_p),
        "base": required(c_void_p),
    },
    "vramp_host_buffer_resize": {
        "host_buffer": HOST_BUFFER,
        "size": parameter(MIB, INVALID_ARGUMENT=[SIZE + 1, HUGE], OK=[0]),
    },
    "vramp_host_buffer_lock": {
        "host_buffer": HOST_BUFFER,
        "offset": parameter(MIB, INVALID_ARGUMENT=[SIZE, HUGE], DRIVER=[0]),
        "size": LENGTH,
    },
    "vramp_host_buffer_unlock": {
        "host_buffer": HOST_BUFFER,
        "offset": parameter(0, INVALID_ARGUMENT=[SIZE, HUGE], DRIVER=[MIB]),
    },
    "vramp_host_buffer_is_locked": {
        "host_buffer": HOST_BUFFER,
        "offset": OFFSET,
        "size": LENGTH,
        "locked": required(ctypes.c_bool),
    },
    "vramp_host_buffer_destroy": {"host_buffer": HOST_BUFFER},
    "vramp_model_create_in_region": {"region": REGION, "options": MODEL_OPTIONS, "model": required(c_void_p)},
    "vramp_upload": {"to": ON_DEVICE, "from": ON_HOST, "size": COPY_SIZE, "stream": STREAM},
    "vramp_download": {"to": ON_HOST, "from": ON_DEVICE, "size": COPY_SIZE, "stream": STREAM},
    "vramp_download_to_file": {
        "path": parameter(attrgetter("output"), INVALID_ARGUMENT=[None], FILE=[b"/no/such/folder/file"]),
        "offset": parameter(0, FILE=[HUGE]),
        "from": ON_DEVICE,
        "size": COPY_SIZE,
        "stream": STREAM,
    },
    "vramp_file_open": {
        "path": parameter(bytes(LIBRARY), INVALID_ARGUMENT=[None], FILE=[b"", b"/no/such/file", b"/"]),
        "file": required(c_void_p),
        "size": optional(c_uint64),
    },
    "vramp_file_upload": {
        "file": FILE,
        "offset": parameter(0, FILE=[2**40, HUGE]),
        "size": parameter(100, FILE=[2**40, HUGE], OK=[0]),
        "to": ON_DEVICE,
        "stream": STREAM,
    },
    "vramp_file_verify": {"file": FILE},
    "vramp_file_close": {"file": FILE},
    "vramp_model_create": {
        "device": DEVICE,
        "capacity": RESERVATION,
        "options": MODEL_OPTIONS,
        "model": required(c_void_p),
    },
    "vramp_model_destroy": {"model": MODEL},
    "vramp_model_declare": {
        "model": MODEL,
        "size": WEIGHT_SIZE,
        "source": SOURCE,
        "offset": WEIGHT_OFFSET,
        "weight": optional(c_size_t),
        "address": optional(c_uint64),
    },
    "vramp_model_redeclare": {
        "model": MODEL,
        "weight": parameter(1, INVALID_ARGUMENT=[0, 2, HUGE]),
        "size": WEIGHT_SIZE,
        "source": SOURCE,
        "offset": WEIGHT_OFFSET,
        "address": optional(c_uint64),
    },
    "vramp_model_undeclare": {"model": MODEL, "weight": parameter(1, INVALID_ARGUMENT=[0, 2, HUGE])},
    "vramp_model_read": {
        "model": MODEL,
        "weight": WEIGHT,
        "offset": parameter(0, INVALID_ARGUMENT=[MIB, HUGE]),
        "size": parameter(4, INVALID_ARGUMENT=[HUGE], OK=[0]),
        "to": required(c_uint8),
    },
    "vramp_model_set_order": {
        "model": MODEL,
        "weights": WEIGHTS,
        "step_sizes": parameter(
            (c_size_t * 1)(1), INVALID_ARGUMENT=[(c_size_t * 1)(0)], LIMIT_EXCEEDED=[(c_size_t * 1)(HUGE)], OK=[None]
        ),
        "step_count": parameter(1, LIMIT_EXCEEDED=[HUGE], OK=[0]),
    },
    "vramp_model_set_budget": {"model": MODEL, "budget": BUDGET},
    "vramp_model_estimate": {
        "model": MODEL,
        "budget": BUDGET,
        "compute_seconds": FIGURE,
        "link_bytes_per_second": FIGURE,
        "estimate": statistics(vramp.Estimate),
    },
    "vramp_model_load": {"model": MODEL, "most_bytes": ANY_AMOUNT, "remaining": optional(c_size_t)},
    "vramp_model_acquire": STEP,
    "vramp_model_release": STEP,
    "vramp_model_set_share": {
        "model": MODEL,
        "weight": WEIGHT,
        # Its source is not a copy.
        "share": parameter(0.0, INVALID_ARGUMENT=[-0.5, 1.5, math.nan], UNSUPPORTED=[0.5]),
    },
    "vramp_model_acquire_in_place": {"model": MODEL, "weight": WEIGHT, "stream": STREAM, "address": required(c_uint64)},
    "vramp_model_lease": {"model": MODEL, "weight": WEIGHT, "words": required(c_void_p)},
    "vramp_model_resident_bytes": {"model": MODEL, "weight": WEIGHT, "bytes": required(c_size_t)},
    "vramp_model_stats": {"model": MODEL, "stats": statistics(vramp.ModelStats)},
    "vramp_version": {},
    "vramp_last_error": {},
    "vramp_trim": {},
    "vramp_sleep": {},
    "vramp_wake": {},
    "vramp_listener_create": {
        "on_drop": parameter(lambda _: ON_DROP, INVALID_ARGUMENT=[lambda _: _abi.OnDropFunction()]),
        "user_data": parameter(None, OK=[HUGE]),
        "listener": required(c_void_p),
    },
    "vramp_listener_destroy": {"listener": LISTENER},
    "vramp_init": {
        "settings": parameter(
            sized(_abi.Settings),
            INVALID_ARGUMENT=[
                *wrong_sizes(_abi.Settings),
                *(sized(_abi.Settings, max_vram=text, headroom=b"64M") for text in BAD_AMOUNTS),
                *(sized(_abi.Settings, max_vram=b"64M", headroom=text) for text in BAD_AMOUNTS),
                *(sized(_abi.Settings, max_vram=b"64M", max_host=text) for text in BAD_AMOUNTS),
                *(sized(_abi.Settings, max_vram=b"64M", named=entries) for entries in BAD_SETTING_LISTS),
            ],
            UNSUPPORTED=[from_the_future(_abi.Settings)],
            OK=[None],
        )
    },
    "vramp_parse_size": {
        "size": parameter(b"6G", INVALID_ARGUMENT=[None, b"50%", b"6", *BAD_AMOUNTS], OK=[b" 1.5 gib "]),
        "bytes": required(c_size_t),
    },
    "vramp_stats": {"device": parameter(0, INVALID_ARGUMENT=NO_SUCH_DEVICES), "stats": statistics(vramp.Stats)},
    "vramp_region_create": {
        "device": DEVICE,
        "size": RESERVATION,
        "options": parameter(
            sized(_abi.RegionOptions),
            INVALID_ARGUMENT=[*wrong_sizes(_abi.RegionOptions), sized(_abi.RegionOptions, flags=2**63)],
            LIMIT_EXCEEDED=[sized(_abi.RegionOptions, page_size=HUGE)],
            UNSUPPORTED=[from_the_future(_abi.RegionOptions)],
            OK=[None],
        ),
        "region": required(c_void_p),
    },
    "vramp_region_destroy": {"region": REGION},
    "vramp_region_fault": {"region": REGION, "offset": OFFSET, "size": LENGTH, "signature": required(c_uint64)},
    "vramp_region_unpin": {
        "region": REGION,
        "offset": parameter(0, INVALID_ARGUMENT=[SIZE, HUGE], NOT_PINNED=[1, 4 * MIB]),
        "size": parameter(MIB, INVALID_ARGUMENT=[0, SIZE + 1, HUGE], NOT_PINNED=[MIB - 1, SIZE]),
        "streams": parameter(lambda objects: (c_void_p * 1)(objects.stream), INVALID_ARGUMENT=[None]),
        "stream_count": parameter(1, LIMIT_EXCEEDED=[1025, HUGE], OK=[0]),
    },
    "vramp_region_invalidate": {"region": REGION, "offset": OFFSET, "size": LENGTH},
    "vramp_region_prioritize": {"region": REGION},
    "vramp_region_deprioritize": {"region": REGION},
    "vramp_region_set_watermark": {"region": REGION, "offset": ANY_AMOUNT},
    "vramp_region_set_floor": {"region": REGION, "offset": ANY_AMOUNT},
    "vramp_region_evict": {"region": REGION, "bytes": ANY_AMOUNT, "evicted": optional(c_size_t)},
    "vramp_region_stats": {"region": REGION, "stats": statistics(vramp.RegionStats)},
    "vramp_region_pages": {"region": REGION, "flags": required(c_uint8), "count": parameter(1, OK=[0, 4])},
    "vramp_scratch_create": {
        "device": DEVICE,
        "capacity": RESERVATION,
        "scratch": required(c_void_p),
        "base": required(c_uint64),
    },
    "vramp_scratch_grow": {
        "scratch": SCRATCH,
        "size": parameter(MIB, INVALID_ARGUMENT=[2**40, HUGE], OK=[0]),
        "backed": optional(c_size_t),
    },
    "vramp_scratch_destroy": {"scratch": SCRATCH},
    "vramp_graph_create": {
        "stream": STREAM,
        "flags": parameter(0, INVALID_ARGUMENT=[8, 2**63, HUGE], OK=[7]),
        "graph": required(c_void_p),
    },
    "vramp_graph_destroy": {"graph": GRAPH},
    "vramp_graph_begin": {"graph": GRAPH},
    "vramp_graph_push": {
        "graph": GRAPH,
        "name": parameter(b"block", INVALID_ARGUMENT=[None, b"\xff"], LIMIT_EXCEEDED=[b"x" * 257], OK=[b"x" * 256]),
    },
    "vramp_graph_pop": {"graph": GRAPH, "broke": optional(ctypes.c_bool)},
    "vramp_graph_pause": {"graph": GRAPH},
    "vramp_graph_resume": {"graph": GRAPH},
    "vramp_graph_set_stream": {"graph": GRAPH, "stream": STREAM},
    "vramp_graph_abort": {"graph": GRAPH},
    "vramp_graph_reset": {"graph": GRAPH},
    "vramp_graph_stats": {"graph": GRAPH, "stats": statistics(vramp.GraphStats)},
}


def parameters_in_header(function):
    return re.findall(r"[ *](\w+)(?:,|$)", FUNCTIONS[function])


def maker(kind):
    return "vramp_file_open" if kind == "file" else f"vramp_{kind}_create"


def create(library, kind, stream):
    made = c_void_p()
    arguments = {"region": (0, SIZE, None, made), "scratch": (0, SIZE, made, c_uint64()), "graph": (stream, 0, made)}
    arguments["model"] = arguments["region"]
    arguments["host_buffer"] = (SIZE, 0, made, c_void_p())
    arguments["listener"] = (ON_DROP, None, made)
    arguments["file"] = (bytes(LIBRARY), made, None)
    assert getattr(library, maker(kind))(*arguments[kind]) == 0
    return made.value


def destroy(library, kind, made):
    return getattr(library, "vramp_file_close" if kind == "file" else f"vramp_{kind}_destroy")(made)


def make_objects(library, stream, function):
    """One live and one destroyed object of each kind, in a state in which `function` can succeed."""
    objects = SimpleNamespace(stream=stream)
    for kind in KINDS:
        setattr(objects, f"stale_{kind}", create(library, kind, stream))
        assert destroy(library, kind, getattr(objects, f"stale_{kind}")) == 0
        setattr(objects, kind, create(library, kind, stream))
    assert library.vramp_region_fault(objects.region, 0, MIB, c_uint64()) == 0
    objects.base = _stats.read(vramp.RegionStats, library.vramp_region_stats, objects.region).base
    if function == "vramp_model_create_in_region":
        assert library.vramp_region_unpin(objects.region, 0, MIB, None, 0) == 0
    if function.startswith("vramp_host_buffer"):
        assert library.vramp_host_buffer_resize(objects.host_buffer, SIZE) == 0
        assert library.vramp_host_buffer_lock(objects.host_buffer, 0, MIB) == 0
    for _ in range(2):
        assert library.vramp_model_declare(objects.model, MIB, SOURCE.good(objects), _abi.ANY_OFFSET, None, None) == 0
    assert library.vramp_model_acquire(objects.model, WEIGHTS.good, 1, stream) == 0
    assert function == "vramp_graph_begin" or library.vramp_graph_begin(objects.graph) == 0
    return objects


def contents(arguments):
    arrays = [getattr(argument, "contents", argument) for argument in arguments]
    return [bytes(array) for array in arrays if isinstance(array, (ctypes.Array, ctypes.Structure))]


def test_every_parameter_in_the_header_has_cases():
    assert {name: list(cases) for name, cases in CASES.items()} == {
        name: parameters_in_header(name) for name in FUNCTIONS
    }
    assert all(case.others for cases in CASES.values() for case in cases.values())


def check(library, function, arguments, expected, what):
    # A failure that no case repeats, so that an old message cannot pass for a new one.
    library.vramp_stats(-12345, None)
    earlier_message, before = library.vramp_last_error(), (vramp.stats(), contents(arguments))
    assert vramp.ErrorCode(getattr(library, function)(*arguments)).name == expected, what
    if expected != "OK":
        assert library.vramp_last_error() not in (b"", earlier_message), what
        assert (vramp.stats(), contents(arguments)) == before, what


@pytest.fixture
def open_file(tmp_path):
    (tmp_path / "open").write_bytes(bytes(4096))
    with open(tmp_path / "open", "r+b") as file:
        yield file


@pytest.mark.parametrize("function", [name for name in FUNCTIONS if parameters_in_header(name)])
def test_a_bad_argument_is_named_and_changes_nothing(function, stream, tmp_path, open_file):
    library, cases = _library.library(), CASES[function]
    # The first trial has only good arguments, so each of the others fails for its own reason.
    trials = [(None, "OK", None), *((name, *other) for name, case in cases.items() for other in case.others)]
    for odd_one, expected, odd_value in trials:
        objects = make_objects(library, stream, function)
        objects.output, objects.descriptor = bytes(tmp_path / "output"), open_file.fileno()
        values = [odd_value if name == odd_one else case.good for name, case in cases.items()]
        arguments = [value(objects) if callable(value) else value for value in values]
        try:
            check(library, function, arguments, expected, f"{odd_one} in {arguments}")
        finally:
            for kind in reversed(KINDS):
                destroy(library, kind, getattr(objects, kind))
                if function.startswith(maker(kind)) and (made := arguments[list(cases).index(kind)]):
                    destroy(library, kind, made[0])


def test_a_destroyed_stream_gives_the_drivers_refusal():
    program = """
        import ctypes, simulated, vramp._library
        cuda, library = simulated.start(), vramp._library.library()
        region, graph = ctypes.c_void_p(), ctypes.c_void_p()
        assert library.vramp_region_create(0, 4096, None, region) == library.vramp_graph_create(None, 0, graph) == 0
        assert library.vramp_region_fault(region, 0, 4096, ctypes.c_uint64()) == 0
        stream = ctypes.c_void_p(cuda.cuStreamCreate(0))
        cuda.cuStreamDestroy_v2(stream.value)
        for function, *arguments in [
            (library.vramp_graph_create, stream, 0, graph),
            (library.vramp_graph_set_stream, graph, stream),
            (library.vramp_region_unpin, region, 0, 4096, stream, 1),
        ]:
            print(vramp.ErrorCode(function(*arguments)).name, library.vramp_last_error().decode())
        assert library.vramp_region_unpin(region, 0, 4096, None, 0) == library.vramp_graph_begin(graph) == 0
    """
    assert output(*simulated(), *python(program)) == "DRIVER cuStreamGetCtx failed with driver code 400\n" * 3
