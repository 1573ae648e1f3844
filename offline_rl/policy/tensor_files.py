"""Safetensors files whose header holds a checksum of the whole file."""

import hashlib
import json
from collections.abc import Mapping

import safetensors
import safetensors.torch
from torch import Tensor

from offline_rl.errors import InputError
from offline_rl.fs.paths import AnyPath

_BLANK = "0" * 64
"""Stands in the checksum's place while that is computed."""


def encode_tensors(tensors: Mapping[str, Tensor]) -> bytes:
    content = safetensors.torch.save(dict(tensors), {"sha256": _BLANK})
    return content.replace(_BLANK.encode(), hashlib.sha256(content).hexdigest().encode(), 1)


def read_tensors(path: AnyPath, cure: str) -> dict[str, Tensor]:
    """Format 1 had no checksums."""
    try:
        tensors = safetensors.torch.load(content := path.read_bytes())
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} is missing or damaged ({error}). {cure}") from None
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    checksum = header.get("__metadata__", {}).get("sha256")
    if checksum and hashlib.sha256(content.replace(checksum.encode(), _BLANK.encode(), 1)).hexdigest() != checksum:
        raise InputError(f"{path} is damaged: it does not match its checksum. {cure}")
    return tensors
