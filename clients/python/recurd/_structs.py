"""The structs of librecurd's headers, field for field. A test compares the two."""

from ctypes import (
    Structure,
    c_bool,
    c_char,
    c_char_p,
    c_double,
    c_int,
    c_int32,
    c_int64,
    c_size_t,
    c_void_p,
    sizeof,
)
from typing import Any, TypeVar

MAX_RANK = 4
BLOB_MAX_RANK = 8

S = TypeVar("S", bound=Structure)


def sized(struct: type[S], **fields: Any) -> S:
    """What RECURD_INIT is in C."""
    return struct(sizeof(struct), **fields)


class ConnectOptions(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("timeout_ms", c_int64),
        ("deadline_ms", c_int64),
        ("token", c_char_p),
        ("token_file", c_char_p),
        ("tls_ca", c_char_p),
    )


class DaemonInfo(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("version", c_char * 32),
        ("device", c_char * 16),
        ("device_name", c_char * 128),
        ("fallback_cause", c_char * 160),
        ("uptime_ms", c_int64),
        ("connections", c_int64),
        ("models", c_int64),
        ("sequences", c_int64),
        ("max_sequences", c_int64),
        ("max_message_bytes", c_int64),
        ("budget_bytes", c_int64),
        ("overhead_bytes", c_int64),
        ("slot_bytes", c_int64),
        ("free_bytes", c_int64),
        ("requests", c_int64),
        ("failures", c_int64),
        ("launches", c_int64),
        ("launched_rows", c_int64),
        ("tokens", c_int64),
        ("leases", c_int64),
        ("buffers", c_int64),
        ("device_buffer_bytes", c_int64),
        ("host_buffer_bytes", c_int64),
        ("mps", c_bool),
    )


class Tensor(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("name", c_char_p),
        ("dtype", c_int),
        ("rank", c_int32),
        ("shape", c_int64 * MAX_RANK),
        ("data", c_void_p),
        ("token_stride", c_int64),
    )


class Option(Structure):
    _fields_ = (("name", c_char_p), ("value", c_double))


class Layer(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("op", c_char_p),
        ("key_heads", c_int32),
        ("value_heads", c_int32),
        ("key_dim", c_int32),
        ("value_dim", c_int32),
        ("parameters", c_void_p),
        ("parameter_count", c_size_t),
        ("num_householder", c_int32),
        ("conv_width", c_int32),
        ("spare_bytes", c_int32),
        ("state_type", c_int),
    )


class ModelDefinition(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("name", c_char_p),
        ("revision", c_char_p),
        ("layers", c_void_p),
        ("layer_count", c_size_t),
        ("deterministic", c_bool),
    )


class SequenceInfo(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("id", c_char_p),
        ("model", c_char_p),
        ("position", c_int64),
        ("bytes", c_int64),
        ("whole", c_bool),
        ("poisoned", c_bool),
        ("leased", c_bool),
        ("lost", c_bool),
        ("pinned", c_bool),
        ("drafted", c_int32),
        ("checkpoints", c_int64),
        ("saved", c_int64),
        ("tier", c_char * 16),
    )


class AdvanceReport(Structure):
    _fields_ = (("size", c_size_t), ("kernel", c_char * 32), ("requests", c_int64))


class AdvanceArgs(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("layer", c_size_t),
        ("sequences", c_void_p),
        ("sequence_count", c_size_t),
        ("cu_seqlens", c_void_p),
        ("inputs", c_void_p),
        ("input_count", c_size_t),
        ("options", c_void_p),
        ("option_count", c_size_t),
        ("kernel", c_char_p),
        ("context_parallel", c_char_p),
        ("output", c_void_p),
        ("output_bytes", c_size_t),
        ("statuses", c_void_p),
        ("report", c_void_p),
        ("path", c_int),
        ("stream", c_void_p),
        ("draft", c_bool),
    )


class AttachOptions(Structure):
    _fields_ = (("size", c_size_t), ("workspace_bytes", c_int64))


class LaunchArgs(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("layer", c_size_t),
        ("slots", c_void_p),
        ("sequence_count", c_size_t),
        ("cu_seqlens", c_void_p),
        ("shortest", c_int32),
        ("longest", c_int32),
        ("inputs", c_void_p),
        ("input_count", c_size_t),
        ("options", c_void_p),
        ("option_count", c_size_t),
        ("kernel", c_char_p),
        ("context_parallel", c_char_p),
        ("output", c_void_p),
        ("output_bytes", c_size_t),
        ("stream", c_void_p),
        ("workspace", c_void_p),
        ("workspace_bytes", c_size_t),
        ("report", c_void_p),
        ("draft", c_bool),
        ("kept", c_void_p),
    )


class OpsArgs(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("op", c_char_p),
        ("device", c_char_p),
        ("stream", c_void_p),
        ("inputs", c_void_p),
        ("input_count", c_size_t),
        ("options", c_void_p),
        ("option_count", c_size_t),
        ("cu_seqlens", c_void_p),
        ("sequence_count", c_size_t),
        ("shortest", c_int32),
        ("longest", c_int32),
        ("initial_states", c_void_p),
        ("final_states", c_void_p),
        ("state_count", c_size_t),
        ("state_indices", c_void_p),
        ("chunk_states", c_void_p),
        ("first_chunks", c_void_p),
        ("output", c_void_p),
        ("output_bytes", c_size_t),
        ("kernel", c_char_p),
        ("context_parallel", c_char_p),
        ("deterministic", c_bool),
        ("workspace", c_void_p),
        ("workspace_bytes", c_size_t),
        ("report", c_void_p),
        ("state_type", c_int),
        ("key_heads", c_int32),
        ("value_heads", c_int32),
        ("key_dim", c_int32),
        ("value_dim", c_int32),
    )


class Blob(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("name", c_char_p),
        ("dtype", c_char_p),
        ("rank", c_int32),
        ("shape", c_int64 * BLOB_MAX_RANK),
        ("data", c_void_p),
        ("bytes", c_size_t),
    )


class CheckpointOptions(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("at", c_void_p),
        ("tokens", c_void_p),
        ("token_count", c_size_t),
        ("salt", c_char_p),
        ("attachments", c_void_p),
        ("attachment_count", c_size_t),
        ("durability", c_char_p),
        ("stream", c_void_p),
        ("publish", c_bool),
    )


class CheckpointInfo(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("position", c_int64),
        ("tier", c_char * 16),
        ("saved", c_bool),
        ("declared", c_bool),
        ("has_tokens", c_bool),
        ("attachment_bytes", c_int64),
    )


class Cargo(Structure):
    _fields_ = (
        ("position", c_int64),
        ("tokens", c_void_p),
        ("token_count", c_size_t),
        ("attachments", c_void_p),
        ("attachment_count", c_size_t),
    )


class ForkOptions(Structure):
    _fields_ = (("size", c_size_t), ("at", c_void_p), ("stream", c_void_p))


class Prefix(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("tokens", c_void_p),
        ("token_count", c_size_t),
        ("salt", c_char_p),
    )


class ExportOptions(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("at", c_void_p),
        ("state_v_first", c_bool),
        ("dtype", c_char_p),
        ("stream", c_void_p),
    )


class KeyUpdateArgs(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("device", c_char_p),
        ("stream", c_void_p),
        ("k", c_void_p),
        ("a", c_void_p),
        ("ka", c_void_p),
        ("output", c_void_p),
        ("output_bytes", c_size_t),
    )
