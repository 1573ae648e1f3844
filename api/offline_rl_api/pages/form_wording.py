"""Messages as a form words them: an option goes by its field's label, and a value stands bare."""

import re
from typing import Any

from markupsafe import Markup, escape

import offline_rl as orl
from offline_rl import hosting
from offline_rl_api.client_wording import for_clients

_LABELS = {"env": "Environment", "header": "Header row", "columns": "Roles by pattern", "allow": "Allowed modules"}


def label_of(option: str) -> str:
    return _LABELS.get(option) or option.replace("_", " ").capitalize()


def value_text(value: Any) -> str:
    """As it is typed into, or chosen in, a field."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def cure_html(cure: orl.Cure) -> Markup:
    settings = []
    for option, value in cure.options.items():
        if option == "columns" and isinstance(value, dict):
            settings += [_setting(f"the role {role}", columns or "no column") for role, columns in value.items()]
        else:
            settings.append(_setting(label_of(option), value))
    return Markup(" and ").join(settings)


def _setting(label: str, value: Any) -> Markup:
    if value is ...:
        return Markup("<b>{}</b>").format(label)
    return Markup("<b>{}</b> to <code>{}</code>").format(label, value_text(value))


def message_html(text: str) -> Markup:
    parts = hosting.split_at_cures(for_clients(text))
    worded = []
    for part, following in zip(parts, [*parts[1:], None], strict=True):
        if isinstance(part, orl.Cure):
            worded.append(cure_html(part))
        else:
            # An option is passed, but a field is set.
            prose = part if following is None else re.sub(r"\bPass $", "Set ", re.sub(r"\bpass $", "set ", part))
            worded.append(escape(prose))
    return Markup().join(worded)


def with_code(text: str) -> Markup:
    """Shows what stands between backticks as code."""
    parts = text.split("`")
    return Markup().join(Markup("<code>{}</code>").format(part) if odd % 2 else part for odd, part in enumerate(parts))
