"""What an import does about the placeholders in its source."""

import math
from collections.abc import Mapping

from offline_rl.episodes.placeholders import PlaceholderCount, PlaceholderCounter
from offline_rl.errors import InputError
from offline_rl.formatting import listing
from offline_rl.sources.options import ImportOptions


def screen(
    tallies: Mapping[str, PlaceholderCounter], options: ImportOptions
) -> tuple[dict[str, list[PlaceholderCount]], list[str]]:
    """Refuses placeholders or returns them, by stored column, to be treated as missing. Also returns warnings."""
    found, warnings = {}, []
    for name, tally in tallies.items():
        placeholders = [sighting for sighting in tally.placeholders() if not _is_choice(name, sighting, options)]
        if placeholders and options.placeholders == "error":
            first = placeholders[0]
            others = [str(sighting) for other in tallies.values() for sighting in other.placeholders()]
            others.remove(str(first))
            raise InputError(
                f"{first.column} is {first.value:.7g} at {first.first}"
                + (f", and in {first.count:,} rows in all" if first.count > 1 else "")
                + ". That is likely a placeholder for a missing value: the column's other values lie between "
                + f"{tally.low[first.element]:.6g} and {tally.high[first.element]:.6g}. "
                + (f"The same goes for {listing(others)}. " if others else "")
                + "Mend it, or pass --placeholders missing with --missing cut or --missing ffill:N. "
                + "If it is a real value, pass --placeholders keep."
            )
        if placeholders:
            found[name] = placeholders
        warnings += [
            f"Placeholders of {sighting}, treated as missing: {sighting.count:,} (first: {sighting.first})."
            for sighting in placeholders
        ]
    # A sensor that was down throughout leaves no other values to judge by.
    if alone := [
        str(sighting)
        for tally in tallies.values()
        for sighting in tally.sightings.values()
        if sighting.value < 0 and tally.low[sighting.element] > tally.high[sighting.element]
    ]:
        warnings.append(f"Possible placeholders, kept because their columns hold nothing else: {listing(alone)}.")
    return found, warnings


def _is_choice(name: str, sighting: PlaceholderCount, options: ImportOptions) -> bool:
    kind, _, count = (options.action_space or "").partition(":")
    return name == "action" and kind == "discrete" and count.isdecimal() and 0 <= sighting.value < int(count)


def element_name(column: str, shape: tuple[int, ...], element: int) -> str:
    return f"{column!r}[{element}]" if math.prod(shape) > 1 else repr(column)
