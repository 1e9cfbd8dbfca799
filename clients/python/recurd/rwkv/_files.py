"""Reads and writes RWKV's files of tensors. Reading never runs code from them."""

from __future__ import annotations

import io
import os
import pickle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from recurd import _files
from recurd._errors import InvalidError, NotFoundError, StorageError, UnsupportedError
from recurd._files import Place

_ZIP = b"PK\x03\x04"


def _safetensors() -> Any:
    try:
        import safetensors.torch
    except ModuleNotFoundError:
        raise UnsupportedError("this file's format needs: pip install safetensors") from None
    return safetensors.torch


def read(place: Place) -> Any:
    """A .pth or a safetensors file. As for the rwkv package, ".pth" may be left out."""
    path = Path(os.fsdecode(place)).expanduser()
    path = next((each for each in (path, Path(f"{path}.pth")) if each.is_file()), path)
    try:
        with path.open("rb") as file:
            start = file.read(9)
    except OSError as error:
        kind = NotFoundError if isinstance(error, FileNotFoundError) else StorageError
        raise kind(f"cannot read {path}: {error.strerror}") from None
    load = _safetensors().load_file if start[8:] == b"{" else None
    try:
        if load:
            return load(path)
        return torch.load(path, "cpu", weights_only=True, mmap=start.startswith(_ZIP))
    except pickle.UnpicklingError:
        raise InvalidError(
            f"{path} is not a file of plain tensors; recurd loads nothing else, as it could be code"
        ) from None
    except Exception as error:  # each format has its own
        raise InvalidError(
            f"{path} is damaged, or not a .pth or safetensors file: {error}"
        ) from None


def write(place: Place, tensors: list[Tensor] | dict[str, Tensor]) -> None:
    if not isinstance(place, str | os.PathLike) or Path(place).suffix not in (
        ".safetensors",
        ".st",
    ):
        buffer = io.BytesIO()
        torch.save(tensors, buffer)
        _files.write(place, buffer.getbuffer())
    elif isinstance(tensors, dict):
        _files.write(place, _safetensors().save(tensors))
    else:
        raise InvalidError("a running state is a list, which only a .pth file can hold")
