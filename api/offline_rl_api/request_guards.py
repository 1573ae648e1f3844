"""What every request must pass before any route sees it."""

from collections.abc import Callable

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from offline_rl_api.sessions import Sessions
from offline_rl_api.settings import ServiceSettings, is_loopback

_OPEN_PATHS = ("/healthz", "/sign-in")
_UPLOAD_PATHS = ("/v1/uploads", "/register")
_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "SAMEORIGIN",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class Guards:
    def __init__(
        self,
        app: ASGIApp,
        settings: ServiceSettings,
        sessions: Sessions | None,
        refuse: Callable[[Request, Exception], Response],
    ) -> None:
        self._app, self._settings, self._sessions, self._refuse = app, settings, sessions, refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        request = Request(scope)
        try:
            self._check_caller(request)
            _check_site(request)
            receive = self._limited(request, receive)
        except HTTPException as refusal:
            return await self._refuse(request, refusal)(scope, receive, send_with_headers)
        return await self._app(scope, receive, send_with_headers)

    def _check_caller(self, request: Request) -> None:
        if self._sessions is None:
            # Another site can make its own name resolve to 127.0.0.1, and is then this server's origin.
            host = request.headers.get("host", "").lower()
            if not is_loopback(host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]):
                raise HTTPException(403, "Without a token, this server answers only to localhost.")
        elif request.scope["path"] not in _OPEN_PATHS and not self._sessions.admits(request):
            message = "Send the server's token, in the header Authorization: Bearer TOKEN."
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})

    def _limited(self, request: Request, receive: Receive) -> Receive:
        is_upload, received = request.scope["path"] in _UPLOAD_PATHS, 0
        most, flag = (self._settings.max_upload, "upload") if is_upload else (self._settings.max_body, "body")
        too_large = HTTPException(413, f"This request may have at most {most:,} bytes (serve --max-{flag}).")
        if int(request.headers.get("content-length", 0)) > most:
            raise too_large

        async def counted() -> Message:
            nonlocal received
            message = await receive()
            if (received := received + len(message.get("body", b""))) > most:
                raise too_large
            return message

        return counted


def _check_site(request: Request) -> None:
    """Browsers say where a request comes from. All that another site may do is to link here."""
    headers = request.headers
    if (site := headers.get("sec-fetch-site")) is not None:
        is_link = request.method == "GET" and headers.get("sec-fetch-dest") == "document"
        foreign = site not in ("same-origin", "none") and not is_link
    else:
        foreign = "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")
    if foreign:
        raise HTTPException(403, "A page of another site cannot use this server.")
