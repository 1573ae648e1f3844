"""The colours of charts."""

import colorsys
from itertools import count

LOG_COLOUR = "#8a9099"
POLICY_COLOUR = "#0072b2"
# Okabe and Ito's colours, which colour-blind readers can tell apart, and then darker ones.
_FIRST = [POLICY_COLOUR, "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"]
_FIRST += ["#332288", "#882255", "#999933", "#1c2128", "#9b4dff", "#8c510a"]
_HUE_STEP = (5**0.5 - 1) / 2
_LIGHTNESS_STEP = 2**0.5 - 1


def palette(size: int) -> list[str]:
    """That many different colours. Irrational steps keep each new one far from those just before it."""
    colours = dict.fromkeys(_FIRST[:size])
    steps = count()
    while len(colours) < size:
        step = next(steps)
        channels = colorsys.hls_to_rgb(step * _HUE_STEP % 1, 0.62 - 0.36 * (step * _LIGHTNESS_STEP % 1), 0.7)
        colours["#" + "".join(f"{round(255 * channel):02x}" for channel in channels)] = None
    return list(colours)


def faded(colour: str, opacity: float) -> str:
    return f"{colour}{round(255 * opacity):02x}"
