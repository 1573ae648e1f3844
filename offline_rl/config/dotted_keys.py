"""Sets a value in a job document by its dotted key, as `--set` and a sweep's grid do."""

from typing import Any

from offline_rl.errors import InputError


def assign(document: dict[str, Any], dotted_key: str, value: Any) -> None:
    *parents, last = dotted_key.split(".")
    holder: Any = document
    try:
        for key in parents:
            place: Any = int(key) if isinstance(holder, list) else key
            inner = holder[place] if isinstance(holder, list) else holder.get(place)
            # A bare name is short for a mapping that holds only the name.
            short = {"name" if key == "algorithm" else "type": inner}
            holder[place] = {} if inner is None else short if isinstance(inner, str) else inner
            holder = holder[place]
        holder[int(last) if isinstance(holder, list) else last] = value
    except (AttributeError, IndexError, TypeError, ValueError):
        raise InputError(f"Cannot set {dotted_key}: the job has no such place.") from None
