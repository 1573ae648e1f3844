"""Renders the Jinja templates into responses."""

import json
import uuid
from typing import Any
from urllib.parse import quote, urlencode

import jinja2
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from offline_rl import hosting
from offline_rl_api.app_state import service_of
from offline_rl_api.pages.form_wording import label_of, message_html, with_code

_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; connect-src 'self'; img-src data:; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)


def _format_number(value: float | None) -> str:
    return f"{value:,}" if isinstance(value, int) else hosting.format_number(value)


def _query_string(**parameters: Any) -> str:
    return urlencode({name: value for name, value in parameters.items() if value}, doseq=True)


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("offline_rl_api.pages"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters |= {
    "number": _format_number,
    "duration": hosting.duration,
    "time": lambda text: text[:16].replace("T", " ") + " UTC",
    "pretty": lambda value: json.dumps(value, indent=1, ensure_ascii=False),
    "message": message_html,
    "with_code": with_code,
    "label": label_of,
}
_templates.globals |= {"query": _query_string}


def render_page(request: Request, template: str, status: int = 200, **values: Any) -> Response:
    html = _templates.get_template(template).render(
        # Goes into the idempotency key, so that a form that is sent twice makes one job.
        form_key=uuid.uuid4().hex,
        path=request.scope["path"],
        here=_address(request),
        has_token=service_of(request).sessions is not None,
        **values,
    )
    return HTMLResponse(html.encode(errors="replace"), status, {"Content-Security-Policy": _CONTENT_SECURITY_POLICY})


def _address(request: Request) -> str:
    return f"{request.scope['path']}?{request.scope['query_string'].decode('latin-1')}".removesuffix("?")


def redirect(path: str) -> Response:
    return RedirectResponse(path, 303)


def error_page(request: Request, status: int, message: str) -> Response:
    if status == 401:
        return redirect(f"/sign-in?to={quote(_address(request) if request.method == 'GET' else '/')}")
    return render_page(request, "error.html", status, message=message, code=status)
