"""Writes the manual's tables of settings from their declarations: python docs/settings_tables.py [PAGE]..."""

import json
import re
import sys
from pathlib import Path

from pydantic import BaseModel

from offline_rl.code_references import resolve

# <!-- settings MODULE:CLASS [BASE, whose unchanged fields are left out] -->, then the table
_TABLE = re.compile(r"^(<!-- settings (.+) -->\n)(?:\|.*\n)*", re.MULTILINE)


def table(settings, base=None):
    inherited = {} if base is None else base.model_fields
    lines = ["| Setting | Default | Meaning |", "|---|---|---|"]
    for name, field in settings.model_fields.items():
        is_section = isinstance(field.default, BaseModel)
        if is_section or name == "type" or (name in inherited and inherited[name].default == field.default):
            continue
        default = "required" if field.is_required() else f"`{json.dumps(field.default).strip(chr(34))}`"
        lines.append(f"| `{name}` | {default} | {' '.join(field.description.split())} |")
    return "\n".join(lines) + "\n"


def refreshed(text):
    return _TABLE.sub(lambda match: match[1] + table(*map(resolve, match[2].split())), text)


if __name__ == "__main__":
    for page in [Path(name) for name in sys.argv[1:]] or Path(__file__).parent.glob("*.md"):
        page.write_text(refreshed(page.read_text()))
