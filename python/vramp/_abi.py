"""The declarations of `vramp.h`. A test holds them to the header."""

import ctypes
from ctypes import POINTER, Structure, c_bool, c_char_p, c_double, c_int, c_int64, c_size_t, c_uint8, c_uint64, c_void_p

ANY_OFFSET = 2**64 - 1
GRAPH_STRICT = 1
GRAPH_SERIAL_CAPTURES = 2
GRAPH_REFUSE_BREAKS = 4
REGION_PAGE_OUT_IN_HOOKS = 1
REGION_SPREAD_MISSES = 2
SOURCE_NEVER_LOCK = 1
SOURCE_COPY = 2

PageOutFunction = ctypes.CFUNCTYPE(None, c_void_p, c_size_t, c_size_t, POINTER(c_bool))


class Settings(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("max_vram", c_char_p),
        ("headroom", c_char_p),
        ("max_host", c_char_p),
        ("named", POINTER(c_char_p)),
    )


class RegionOptions(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("page_size", c_size_t),
        ("flags", c_uint64),
        ("page_out", PageOutFunction),
        ("user_data", c_void_p),
    )


class ModelOptions(Structure):
    _fields_ = (("struct_size", c_size_t), ("budget", c_size_t), ("activation_bytes", c_size_t))


class Source(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("host", c_void_p),
        ("path", c_char_p),
        ("file_offset", c_uint64),
        ("flags", c_uint64),
    )


class Problem(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("page_size", c_size_t),
        ("weight_count", c_size_t),
        ("offsets", POINTER(c_size_t)),
        ("sizes", POINTER(c_size_t)),
        ("order", POINTER(c_size_t)),
        ("step_sizes", POINTER(c_size_t)),
        ("step_count", c_size_t),
        ("budget", c_size_t),
        ("link_bytes_per_second", c_double),
        ("compute_seconds", c_double),
        ("step_seconds", POINTER(c_double)),
    )


class Drop(Structure):
    _fields_ = (("region", c_void_p), ("model", c_void_p), ("bytes", c_size_t))


OnDropFunction = ctypes.CFUNCTYPE(None, c_void_p, POINTER(Drop), c_size_t)

TEXT_FUNCTIONS = ("vramp_last_error", "vramp_version")

# The parameters of the functions that return a `vramp_error_t`.
PARAMETERS: dict[str, tuple[type, ...]] = {
    "vramp_init": (POINTER(Settings),),
    "vramp_parse_size": (c_char_p, POINTER(c_size_t)),
    "vramp_stats": (c_int, c_void_p),
    "vramp_trim": (),
    "vramp_sleep": (),
    "vramp_wake": (),
    "vramp_listener_create": (OnDropFunction, c_void_p, POINTER(c_void_p)),
    "vramp_listener_destroy": (c_void_p,),
    "vramp_region_create": (c_int, c_size_t, POINTER(RegionOptions), POINTER(c_void_p)),
    "vramp_region_destroy": (c_void_p,),
    "vramp_region_fault": (c_void_p, c_size_t, c_size_t, POINTER(c_uint64)),
    "vramp_region_unpin": (c_void_p, c_size_t, c_size_t, POINTER(c_void_p), c_size_t),
    "vramp_region_set_name": (c_void_p, c_char_p),
    "vramp_model_set_name": (c_void_p, c_char_p),
    "vramp_region_invalidate": (c_void_p, c_size_t, c_size_t),
    "vramp_region_prioritize": (c_void_p,),
    "vramp_region_deprioritize": (c_void_p,),
    "vramp_region_set_watermark": (c_void_p, c_size_t),
    "vramp_region_set_floor": (c_void_p, c_size_t),
    "vramp_region_evict": (c_void_p, c_size_t, POINTER(c_size_t)),
    "vramp_region_stats": (c_void_p, c_void_p),
    "vramp_region_pages": (c_void_p, POINTER(c_uint8), c_size_t),
    "vramp_scratch_create": (c_int, c_size_t, POINTER(c_void_p), POINTER(c_uint64)),
    "vramp_scratch_grow": (c_void_p, c_size_t, POINTER(c_size_t)),
    "vramp_scratch_destroy": (c_void_p,),
    "vramp_upload": (c_uint64, c_void_p, c_size_t, c_void_p),
    "vramp_download": (c_void_p, c_uint64, c_size_t, c_void_p),
    "vramp_download_to_file": (c_char_p, c_uint64, c_uint64, c_size_t, c_void_p),
    "vramp_compare": (c_uint64, c_void_p, c_size_t, c_void_p, POINTER(c_bool)),
    "vramp_descriptor_read": (c_int64, c_uint64, c_size_t, c_void_p),
    "vramp_descriptor_write": (c_int64, c_uint64, c_size_t, c_void_p),
    "vramp_descriptor_upload": (c_int64, c_uint64, c_size_t, c_uint64, c_void_p),
    "vramp_descriptor_download": (c_int64, c_uint64, c_size_t, c_uint64, c_void_p),
    "vramp_release_staging": (),
    "vramp_host_buffer_create": (c_size_t, c_size_t, POINTER(c_void_p), POINTER(c_void_p)),
    "vramp_host_buffer_resize": (c_void_p, c_size_t),
    "vramp_host_buffer_lock": (c_void_p, c_size_t, c_size_t),
    "vramp_host_buffer_unlock": (c_void_p, c_size_t),
    "vramp_host_buffer_is_locked": (c_void_p, c_size_t, c_size_t, POINTER(c_bool)),
    "vramp_host_buffer_destroy": (c_void_p,),
    "vramp_file_open": (c_char_p, POINTER(c_void_p), POINTER(c_uint64)),
    "vramp_file_upload": (c_void_p, c_uint64, c_size_t, c_uint64, c_void_p),
    "vramp_file_verify": (c_void_p,),
    "vramp_file_close": (c_void_p,),
    "vramp_model_create": (c_int, c_size_t, POINTER(ModelOptions), POINTER(c_void_p)),
    "vramp_model_create_in_region": (c_void_p, POINTER(ModelOptions), POINTER(c_void_p)),
    "vramp_model_destroy": (c_void_p,),
    "vramp_model_declare": (c_void_p, c_size_t, POINTER(Source), c_uint64, POINTER(c_size_t), POINTER(c_uint64)),
    "vramp_model_redeclare": (c_void_p, c_size_t, c_size_t, POINTER(Source), c_uint64, POINTER(c_uint64)),
    "vramp_model_undeclare": (c_void_p, c_size_t),
    "vramp_model_read": (c_void_p, c_size_t, c_size_t, c_size_t, c_void_p),
    "vramp_model_set_order": (c_void_p, POINTER(c_size_t), POINTER(c_size_t), c_size_t),
    "vramp_model_set_budget": (c_void_p, c_size_t),
    "vramp_model_estimate": (c_void_p, c_size_t, c_double, c_double, c_void_p),
    "vramp_model_load": (c_void_p, c_size_t, POINTER(c_size_t)),
    "vramp_model_acquire": (c_void_p, POINTER(c_size_t), c_size_t, c_void_p),
    "vramp_model_set_share": (c_void_p, c_size_t, c_double),
    "vramp_model_acquire_in_place": (c_void_p, c_size_t, c_void_p, POINTER(c_uint64)),
    "vramp_model_lease": (c_void_p, c_size_t, POINTER(c_void_p)),
    "vramp_model_resident_bytes": (c_void_p, c_size_t, POINTER(c_size_t)),
    "vramp_model_release": (c_void_p, POINTER(c_size_t), c_size_t, c_void_p),
    "vramp_model_stats": (c_void_p, c_void_p),
    "vramp_plan": (POINTER(Problem), POINTER(c_int64), c_size_t, c_void_p),
    "vramp_graph_create": (c_void_p, c_uint64, POINTER(c_void_p)),
    "vramp_graph_destroy": (c_void_p,),
    "vramp_graph_begin": (c_void_p,),
    "vramp_graph_push": (c_void_p, c_char_p),
    "vramp_graph_pop": (c_void_p, POINTER(c_bool)),
    "vramp_graph_pause": (c_void_p,),
    "vramp_graph_resume": (c_void_p,),
    "vramp_graph_set_stream": (c_void_p, c_void_p),
    "vramp_graph_abort": (c_void_p,),
    "vramp_graph_reset": (c_void_p,),
    "vramp_graph_stats": (c_void_p, c_void_p),
}


def declare(library: ctypes.CDLL) -> None:
    for name in TEXT_FUNCTIONS:
        getattr(library, name).restype = c_char_p
    for name, parameters in PARAMETERS.items():
        getattr(library, name).argtypes = parameters
