"""Authentication: by the bearer token, or by the session that a browser gets for it."""

import hmac
import secrets
import time
from contextlib import suppress
from pathlib import Path

from starlette.requests import HTTPConnection
from starlette.responses import Response

from offline_rl_api.service_folders import service_folder

_COOKIE = "offline_rl_session"
_SESSION_SECONDS = 12 * 3600


class Sessions:
    """A session is an empty file, so it outlives a restart and ends for every copy of its cookie at once."""

    def __init__(self, token: str) -> None:
        self._token = token
        self._folder = service_folder("sessions")

    def is_token(self, text: str) -> bool:
        return hmac.compare_digest(text.strip().encode(errors="replace"), self._token.encode())

    def admits(self, request: HTTPConnection) -> bool:
        scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            return self.is_token(credentials)
        return _is_current(self._file(request.cookies.get(_COOKIE, "")))

    def begin(self, request: HTTPConnection, response: Response) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        for file in self._folder.iterdir():
            if not _is_current(file):
                file.unlink(missing_ok=True)
        cookie = secrets.token_urlsafe(32)
        self._file(cookie).touch()
        secure = request.url.scheme == "https" or request.headers.get("origin", "").startswith("https:")
        response.set_cookie(_COOKIE, cookie, max_age=_SESSION_SECONDS, httponly=True, samesite="lax", secure=secure)

    def end(self, request: HTTPConnection, response: Response) -> None:
        self._file(request.cookies.get(_COOKIE, "")).unlink(missing_ok=True)
        response.delete_cookie(_COOKIE)

    def _file(self, cookie: str) -> Path:
        """Its name reveals no cookie, and changes with the token."""
        return self._folder / hmac.new(self._token.encode(), cookie.encode(errors="replace"), "sha256").hexdigest()


def _is_current(session: Path) -> bool:
    with suppress(FileNotFoundError):
        return time.time() - session.stat().st_mtime < _SESSION_SECONDS
    return False
