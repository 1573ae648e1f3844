"""Renders the Jinja templates into responses."""

import json
import uuid
from base64 import b64encode
from hashlib import sha256
from typing import Any
from urllib.parse import quote, urlencode

import jinja2
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from offline_rl import hosting
from offline_rl_api.app_state import service_of


def _format_number(value: float | None) -> str:
    return f"{value:,}" if isinstance(value, int) else hosting.format_number(value)


def _query_string(**parameters: Any) -> str:
    return urlencode({name: value for name, value in parameters.items() if value}, doseq=True)


def _csp_hash(source: str) -> str:
    return f"'sha256-{b64encode(sha256(source.encode()).digest()).decode()}'"


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("offline_rl_api.pages"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters |= {
    "number": _format_number,
    "time": lambda text: text[:16].replace("T", " ") + " UTC",
    "pretty": lambda value: json.dumps(value, indent=1, ensure_ascii=False),
}
_templates.globals |= {"query": _query_string}


_INLINE = {
    "style": _templates.get_template("style.css").render(),
    "script": _templates.get_template("page.js").render(),
}
_CONTENT_SECURITY_POLICY = "; ".join(
    [
        "default-src 'none'; connect-src 'self'; img-src data:; frame-src 'self'",
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
        *(f"{kind}-src {_csp_hash(source)}" for kind, source in _INLINE.items()),
    ]
)


def render_page(request: Request, template: str, status: int = 200, **values: Any) -> Response:
    html = _templates.get_template(template).render(
        # Goes into the idempotency key, so that a form that is sent twice makes one job.
        form_key=uuid.uuid4().hex,
        path=request.scope["path"],
        has_token=service_of(request).sessions is not None,
        **_INLINE | values,
    )
    return HTMLResponse(html, status, {"Content-Security-Policy": _CONTENT_SECURITY_POLICY})


def redirect(path: str) -> Response:
    return RedirectResponse(path, 303)


def error_page(request: Request, status: int, message: str) -> Response:
    if status == 401:
        here = f"{request.scope['path']}?{request.scope['query_string'].decode('latin-1')}".removesuffix("?")
        return redirect(f"/sign-in?to={quote(here if request.method == 'GET' else '/')}")
    return render_page(request, "error.html", status, message=message, code=status)
