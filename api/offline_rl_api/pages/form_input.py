"""What the forms share: their idempotency key, and the problem that sends one back to its user."""

import re
from dataclasses import dataclass
from hashlib import sha256
from typing import Annotated

from fastapi import Depends, Request
from pydantic import ValidationError

import offline_rl as orl
from offline_rl import hosting
from offline_rl_api.error_responses import as_http_error
from offline_rl_api.request_models import check_storable_json

_LEADING_KEY = re.compile(r"^([\w.]+): ", re.MULTILINE)


@dataclass(frozen=True)
class FormProblem:
    message: str
    status: int = 200

    @classmethod
    def of(cls, error: orl.OfflineRLError | ValidationError) -> "FormProblem":
        if isinstance(error, ValidationError):
            return cls(hosting.explain(error), 422)
        return cls(str(error), as_http_error(error).status_code)

    @property
    def cures(self) -> list[orl.Cure]:
        return hosting.cures_in(self.message)

    @property
    def fields(self) -> set[str]:
        """Those that it advises on, and every part of the keys whose values it refuses."""
        refused = {part for key in _LEADING_KEY.findall(self.message) for part in key.split(".")}
        return refused | {option for cure in self.cures for option in cure.options}


async def _text_fields(request: Request) -> dict[str, str]:
    async with request.form(max_files=0, max_fields=1000) as form:
        return filled_in(dict(form))


def filled_in(form: dict[str, object]) -> dict[str, str]:
    values = {name: value.strip() for name, value in form.items() if isinstance(value, str) and value.strip()}
    check_storable_json(values)
    return values


FormValues = Annotated[dict[str, str], Depends(_text_fields)]
"""The fields that were not left blank."""


def idempotency_key(values: dict[str, str], *others: object) -> str:
    """Takes the form's own key out of its values. They count too, since the back button lets a form be sent anew."""
    key = sha256(ascii([values, others]).encode()).hexdigest()
    if values.pop("form_key", None) is None:
        raise orl.InputError("This is not a form's own request. Programs use the routes under /v1.")
    return key
