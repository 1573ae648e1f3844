"""Turns an import's options into the fields of its form, and back."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import offline_rl as orl
from offline_rl import hosting
from offline_rl_api.pages.form_wording import value_text
from offline_rl_api.request_models import Registration

MAX_LISTED_COLUMNS = 200
_ROLE_ORDER = ("obs", "action", "reward", "cost", *hosting.ROLES)
_QUOTED = re.compile(r"""(['"`])(.+)\1|[‘“](.+)[’”]""")  # noqa: RUF001

Roles = dict[str, list[str]]


@dataclass(frozen=True)
class OptionField:
    name: str
    description: str
    default: str
    choices: list[str]
    """Empty for a field of text."""


@cache
def option_fields() -> list[OptionField]:
    fields = []
    for name, schema in Registration.model_json_schema()["properties"].items():
        if name not in ("name", "source", "columns"):
            kinds = schema.get("anyOf", [schema])
            is_flag = any(kind.get("type") == "boolean" for kind in kinds)
            choices = ["yes", "no"] if is_flag else [choice for kind in kinds for choice in kind.get("enum", ())]
            default = "" if schema.get("default") is None else value_text(schema["default"])
            fields.append(OptionField(name, schema["description"], default, choices))
    return fields


def form_values(options: Mapping[str, Any]) -> dict[str, str]:
    values = {name: value_text(value) for name, value in options.items()}
    return values | {"columns": _columns_text(options.get("columns", {}))}


def shown_roles(inspection: Mapping[str, Any]) -> dict[str, str]:
    """The role that each listed column's menu shows. Of several, that is the one that matters most."""
    roles: dict[str, str] = dict.fromkeys(list(inspection["columns"])[:MAX_LISTED_COLUMNS], "")
    for role in reversed(_ROLE_ORDER):
        names = (name.removeprefix("not:") for name in inspection["roles"].get(role, ()))
        roles |= {name: role for name in names if name in roles}
    return roles


def with_changes(values: Mapping[str, str], inspection: Mapping[str, Any] | None) -> dict[str, str]:
    """The form's own fields, with the menus' roles and the cure whose button was pressed worked into them."""
    known = {"name", "source", *(field.name for field in option_fields())}
    changed = {name: _unquoted(value) for name, value in values.items() if name in known}
    columns = _parse_columns(values.get("columns", ""))
    if inspection is not None:
        columns |= _changed_roles(values, inspection)
    for cure in hosting.cures_in(values.get("cure", "")):
        for option, value in cure.options.items():
            if option == "columns" and isinstance(value, dict):
                columns |= {str(role): _as_list(names) for role, names in value.items()}
            else:
                changed[option] = value_text(value)
    return changed | {"columns": _columns_text(columns)}


def registration_of(values: Mapping[str, str]) -> Registration:
    flags = {field.name for field in option_fields() if field.choices == ["yes", "no"]}
    options: dict[str, Any] = {name: value == "yes" if name in flags else value for name, value in values.items()}
    return Registration(**options | {"columns": _parse_columns(values["columns"])})


def _changed_roles(values: Mapping[str, str], inspection: Mapping[str, Any]) -> Roles:
    """Only the roles whose menus were changed, since naming a column can mean more than guessing it."""
    before = shown_roles(inspection)
    after = {name: values.get(f"role-{number}", "") for number, name in enumerate(before)}
    moved = [name for name in before if before[name] != after[name]]
    changed: Roles = {}
    for role in filter(None, {roles[name] for name in moved for roles in (before, after)}):
        left = {name for name in moved if before[name] == role}
        stayed = [name for name in inspection["roles"].get(role, ()) if name.removeprefix("not:") not in left]
        changed[role] = list(dict.fromkeys([*stayed, *(name for name in moved if after[name] == role)]))
    return changed


def _as_list(names: Any) -> list[str]:
    return list(map(str, names)) if isinstance(names, list) else [str(names)]


def _unquoted(text: str) -> str:
    """Advice is often pasted with the quotes that a shell needs."""
    match = _QUOTED.fullmatch(text)
    return text if match is None else match[2] or match[3]


def _columns_text(columns: Mapping[str, list[str]]) -> str:
    lines = []
    for role, patterns in columns.items():
        # A name that holds a comma is recognised only on a line of its own.
        is_plain = not any("," in pattern for pattern in patterns)
        lines += [f"{role}={pattern}" for pattern in ([",".join(patterns)] if is_plain else patterns)]
    return "\n".join(" ".join(line.split()) for line in lines)


def _parse_columns(text: str) -> Roles:
    columns: Roles = {}
    for line in filter(str.strip, text.splitlines()):
        role, equals, patterns = _unquoted(line.strip()).partition("=")
        if not equals:
            raise orl.InputError(f"columns: write each line as ROLE=COLUMNS, unlike {line!r}.")
        columns.setdefault(role.strip(), []).extend(filter(None, [patterns.strip()]))
    return columns
