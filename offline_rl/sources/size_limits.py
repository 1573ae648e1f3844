"""Bounds on what a source may hold, so that a hostile or broken file is refused quickly."""

from offline_rl.cures import cure
from offline_rl.episodes.spaces import MAX_DEPTH
from offline_rl.errors import InputError

MAX_CELL_BYTES = 16 * 2**20
"""The limit on a table's cell, and on a line of a text table."""
MAX_RLLIB_BATCH_BYTES = 512 * 2**20
"""The limit on one of RLlib's lines or cells, which hold many steps each, after decompression."""
MAX_JSON_ARRAY_BYTES = 512 * 2**20
"""The limit on a file that is one JSON array, which must be parsed whole."""
MAX_CATEGORIES = 10_000
_FREE_EXPANSION_BYTES = 64 * 2**20


def check_expansion(name: object, stored_bytes: int, expanded_bytes: int, max_expansion: int, factor: int = 1) -> None:
    """Refuses a decompression bomb. `factor` multiplies the allowance."""
    if expanded_bytes > _FREE_EXPANSION_BYTES + factor * max_expansion * stored_bytes:
        raise InputError(
            f"{name} expands from {stored_bytes:,} bytes to over {factor * max_expansion} times that. "
            f"If it should, raise {cure(max_expansion=...)}."
        )


def too_deep(where: str) -> InputError:
    return InputError(f"{where} is nested more than {MAX_DEPTH} levels deep, which is the limit. Flatten it.")


def too_large(where: str, limit: int) -> InputError:
    return InputError(f"{where} is larger than the limit of {limit // 2**20} MB.")
