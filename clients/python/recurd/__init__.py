"""The client of recurd, a daemon that keeps the recurrent state of linear-attention models.

    client = recurd.connect()  # or recurd.serve(), for a private daemon
    layer = recurd.Layer("gated_delta_rule", key_heads=2, value_heads=4, key_dim=64, value_dim=64)
    sequence = client.define("demo", [layer]).open("chat-17")
    o = sequence.advance(0, q=q, k=k, v=v, g=g, beta=beta)

`recurd.aio` is the same for asyncio. With PyTorch, `recurd.ops` has the kernels alone, and
`recurd.transformers` and `recurd.rwkv` run whole models.
"""

import importlib
from typing import TYPE_CHECKING

from recurd._advance import Advance, Call
from recurd._attachment import Attachment, Lease
from recurd._buffer import Buffer
from recurd._checkpoints import CheckpointInfo
from recurd._client import Client, DaemonInfo, Model, Sequence, connect, serve
from recurd._daemon import Daemon
from recurd._errors import (
    BusyError,
    CancelledError,
    ConflictError,
    DamagedError,
    DeniedError,
    Error,
    ExpiredError,
    ForkedError,
    FullError,
    InvalidError,
    LeasedError,
    LostError,
    NonFiniteError,
    NotFoundError,
    NotWholeError,
    OutcomeUnknownError,
    PoisonedError,
    StaleError,
    StorageError,
    UnavailableError,
    UnsupportedError,
)
from recurd._layer import Layer, preset, presets
from recurd._library import c as _c
from recurd._listings import BackupInfo, Erased, ModelInfo, PrefixInfo, SequenceInfo
from recurd._tensors import Tensors
from recurd._transfer import Transfer, TransferReport

__version__: str = _c.recurd_version().decode()

__all__ = [
    "Advance",
    "Attachment",
    "BackupInfo",
    "Buffer",
    "BusyError",
    "Call",
    "CancelledError",
    "CheckpointInfo",
    "Client",
    "ConflictError",
    "Daemon",
    "DaemonInfo",
    "DamagedError",
    "DeniedError",
    "Erased",
    "Error",
    "ExpiredError",
    "ForkedError",
    "FullError",
    "InvalidError",
    "Layer",
    "Lease",
    "LeasedError",
    "LostError",
    "Model",
    "ModelInfo",
    "NonFiniteError",
    "NotFoundError",
    "NotWholeError",
    "OutcomeUnknownError",
    "PoisonedError",
    "PrefixInfo",
    "Sequence",
    "SequenceInfo",
    "StaleError",
    "StorageError",
    "Tensors",
    "Transfer",
    "TransferReport",
    "UnavailableError",
    "UnsupportedError",
    "connect",
    "preset",
    "presets",
    "serve",
]

if TYPE_CHECKING:
    from recurd import aio as aio
    from recurd import ops as ops
    from recurd import rwkv as rwkv
    from recurd import transformers as transformers
else:
    # Importing asyncio or PyTorch takes time that most programs need not spend.
    def __getattr__(name: str) -> object:
        if name in ("aio", "ops", "rwkv", "transformers"):
            return importlib.import_module(f"recurd.{name}")
        raise AttributeError(f"module 'recurd' has no attribute {name!r}")
