"""Safetensors files whose header holds a checksum of the whole file."""

import hashlib
import json
from collections.abc import Mapping

import safetensors
import safetensors.torch
from torch import Tensor

from offline_rl.errors import InputError
from offline_rl.fs.paths import AnyPath

_BLANK_CHECKSUM = "0" * 64
"""Holds the checksum's place in the header while the file is hashed."""


def encode_tensors(tensors: Mapping[str, Tensor]) -> bytes:
    content = safetensors.torch.save(dict(tensors), {"sha256": _BLANK_CHECKSUM})
    return content.replace(_BLANK_CHECKSUM.encode(), hashlib.sha256(content).hexdigest().encode(), 1)


def read_tensors(path: AnyPath, hint: str) -> dict[str, Tensor]:
    """Reads a file, and verifies its checksum if it has one: format 1 had none. `hint` ends any error message."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} is missing or damaged ({error}). {hint}") from None
    return decode_tensors(content, str(path), hint)


def decode_tensors(content: bytes, source: str, hint: str) -> dict[str, Tensor]:
    try:
        tensors = safetensors.torch.load(content)
    except safetensors.SafetensorError as error:
        raise InputError(f"{source} is missing or damaged ({error}). {hint}") from None
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    checksum = header.get("__metadata__", {}).get("sha256")
    if (
        checksum
        and hashlib.sha256(content.replace(checksum.encode(), _BLANK_CHECKSUM.encode(), 1)).hexdigest() != checksum
    ):
        raise InputError(f"{source} is damaged: it does not match its checksum. {hint}")
    return tensors
