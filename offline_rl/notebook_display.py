"""Small HTML tables, for `_repr_html_` in notebooks."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape

from offline_rl.formatting import number

_CELL = 'style="text-align: left; vertical-align: top"'


def interval_text(interval: Mapping[str, float] | None) -> str | None:
    if interval is None:
        return None
    return f"{number(interval['value'])} ({number(interval['low'])} to {number(interval['high'])})"


def card(title: str, lead: str | None, rows: Iterable[tuple[str, str | None]], notes: Sequence[str] = ()) -> str:
    """Rows without a value are left out. It sets no colours, so that it suits light and dark themes."""
    cells = "".join(
        f"<tr><th {_CELL}>{escape(label)}</th><td {_CELL}>{escape(value)}</td></tr>" for label, value in rows if value
    )
    lead_html = f"<p>{escape(lead)}</p>" if lead else ""
    notes_html = f"<ul>{''.join(f'<li>{escape(note)}</li>' for note in notes)}</ul>" if notes else ""
    # The classes keep MathJax from reading two dollar signs in a user's text as a formula.
    opening = '<div class="tex2jax_ignore mathjax_ignore">'
    return f"{opening}<b>{escape(title)}</b>{lead_html}<table>{cells}</table>{notes_html}</div>"
