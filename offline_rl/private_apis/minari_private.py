"""Minari's private names."""

from typing import Any


def storage_class(data_format: str) -> Any:
    """Minari's public readers call the entry point that a dataset names. Its storage classes do not."""
    from minari.dataset._storages import get_minari_storage

    return get_minari_storage(data_format)
