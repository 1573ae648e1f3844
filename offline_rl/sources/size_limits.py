"""Bounds on what a source may hold, so that a hostile or broken file is refused quickly."""

from offline_rl.episodes.spaces import MAX_DEPTH
from offline_rl.errors import InputError

CELL_BYTES = 16 * 2**20
"""A cell of a table, and a line of a text one."""
BATCH_BYTES = 512 * 2**20
"""One of RLlib's lines or cells, which hold many steps each, once it is decompressed."""
CATEGORIES = 10_000
_FREE_EXPANSION_BYTES = 64 * 2**20


def check_expansion(name: object, stored: int, expanded: int, most: int) -> None:
    if expanded > _FREE_EXPANSION_BYTES + most * stored:
        raise InputError(
            f"{name} expands from {stored:,} bytes to over {most} times that. If it should, raise --max-expansion."
        )


def too_deep(where: str) -> InputError:
    return InputError(f"{where} is nested more than {MAX_DEPTH} levels deep, which is the limit. Flatten it.")


def too_large(where: str, limit: int) -> InputError:
    return InputError(f"{where} is larger than the limit of {limit // 2**20} MB.")
