"""Sets a value in a job document by its dotted key, as `--set` and a sweep's grid do."""

from typing import Any

from offline_rl.errors import InputError


def assign(document: dict[str, Any], dotted_key: str, value: Any) -> None:
    *parents, last = dotted_key.split(".")
    container: Any = document
    try:
        for key in parents:
            index: Any = int(key) if isinstance(container, list) else key
            child = container[index] if isinstance(container, list) else container.get(index)
            if child is None:
                child = {}
            elif isinstance(child, str):
                # A bare name is short for a mapping that holds only the name.
                child = {"name" if key == "algorithm" else "type": child}
            container[index] = child
            container = child
        container[int(last) if isinstance(container, list) else last] = value
    except (AttributeError, IndexError, TypeError, ValueError):
        raise InputError(f"Cannot set {dotted_key}: the job has no such place.") from None
