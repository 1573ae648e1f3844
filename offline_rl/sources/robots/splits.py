"""The `split` option: a split's name, a range of its episodes, or both, as in `train[:100]`."""

import re
from collections.abc import Collection

from offline_rl.cures import cure
from offline_rl.errors import InputError, suggestion


def parse_split(text: str | None, available: Collection[str], source: str) -> tuple[str | None, slice]:
    if text is None or text in available:
        return text, slice(None)
    match = re.fullmatch(r"([^\[\]]*)(?:\[(\d{0,18}):(\d{0,18})\])?", text.strip())
    if match is None:
        raise InputError(
            f"{cure(split=...)} takes a name, a range of episodes or both, as in train[:100]; got {text!r}."
        )
    name, *bounds = match.groups()
    if name and name not in available:
        raise InputError(f"{source} has no split {name!r}. {suggestion(name, available)}")
    return name or None, slice(*(int(bound) if bound else None for bound in bounds))


def first_episodes_advice(name: str | None, chosen: slice, complete: int) -> str:
    """What to do about a download that holds only a split's first `complete` episodes."""
    if complete <= (chosen.start or 0):
        return "Copy or download it again."
    first_ones = cure(split=f"{name or ''}[{chosen.start or ''}:{complete}]")
    return f"Copy or download it again, or pass {first_ones} for the episodes before it."
