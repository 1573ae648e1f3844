"""ASGI middleware for authentication, cross-site protection, body size limits and security headers."""

from collections.abc import Callable

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from offline_rl_api.authentication import Sessions
from offline_rl_api.settings import ServiceSettings, is_loopback

_PUBLIC_PATHS = ("/healthz", "/sign-in")
_STATIC_PREFIX = "/static/"
_UPLOAD_PATHS = ("/v1/uploads", "/register")
_SECURITY_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "SAMEORIGIN",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
}


class RequestGuards:
    def __init__(
        self,
        app: ASGIApp,
        settings: ServiceSettings,
        sessions: Sessions | None,
        error_response: Callable[[Request, Exception], Response],
    ) -> None:
        self._app = app
        self._settings = settings
        self._sessions = sessions
        self._error_response = error_response

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_SECURITY_HEADERS)
                headers["Cache-Control"] = "no-cache" if scope["path"].startswith(_STATIC_PREFIX) else "no-store"
            await send(message)

        request = Request(scope)
        try:
            self._check_caller(request)
            _check_same_origin(request)
            receive = self._limit_body(request, receive)
        except HTTPException as error:
            return await self._error_response(request, error)(scope, receive, send_with_headers)
        return await self._app(scope, receive, send_with_headers)

    def _check_caller(self, request: Request) -> None:
        if self._sessions is None:
            # Against DNS rebinding: a site whose name resolves to 127.0.0.1 would count as the same origin.
            host = request.headers.get("host", "").lower()
            hostname = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
            if not is_loopback(hostname):
                raise HTTPException(403, "Without a token, this server answers only to localhost.")
        elif not _is_public(request.scope["path"]) and not self._sessions.admits(request):
            message = "Send the server's token, in the header Authorization: Bearer TOKEN."
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})

    def _limit_body(self, request: Request, receive: Receive) -> Receive:
        max_bytes = self._settings.max_upload if request.scope["path"] in _UPLOAD_PATHS else self._settings.max_body
        too_large = HTTPException(413, f"This request may have at most {max_bytes:,} bytes on this server.")
        if int(request.headers.get("content-length", 0)) > max_bytes:
            raise too_large
        received = 0

        async def counting_receive() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > max_bytes:
                raise too_large
            return message

        return counting_receive


def _is_public(path: str) -> bool:
    return path in _PUBLIC_PATHS or path.startswith(_STATIC_PREFIX)


def _check_same_origin(request: Request) -> None:
    """Refuses what a browser marks as coming from another site, unless it only follows a link (CSRF protection)."""
    headers = request.headers
    if (site := headers.get("sec-fetch-site")) is not None:
        is_link = request.method == "GET" and headers.get("sec-fetch-dest") == "document"
        cross_origin = site not in ("same-origin", "none") and not is_link
    else:
        cross_origin = "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")
    if cross_origin:
        raise HTTPException(403, "A page of another site cannot use this server.")
