"""Authentication: by the bearer token, or by the signed cookie that a browser gets for it."""

import hmac

from itsdangerous import TimestampSigner
from starlette.requests import HTTPConnection
from starlette.responses import Response

_COOKIE = "offline_rl_session"
_SESSION_SECONDS = 12 * 3600


class Sessions:
    def __init__(self, token: str) -> None:
        self._token = token
        self._signer = TimestampSigner(token, salt=_COOKIE, key_derivation="hmac", digest_method="sha256")

    def is_token(self, text: str) -> bool:
        return hmac.compare_digest(text.strip().encode(errors="replace"), self._token.encode())

    def admits(self, request: HTTPConnection) -> bool:
        scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            return self.is_token(credentials)
        return self._signer.validate(request.cookies.get(_COOKIE, ""), max_age=_SESSION_SECONDS)

    def begin(self, request: HTTPConnection, response: Response) -> None:
        secure = request.url.scheme == "https" or request.headers.get("origin", "").startswith("https:")
        value = self._signer.sign("signed-in").decode()
        response.set_cookie(_COOKIE, value, max_age=_SESSION_SECONDS, httponly=True, samesite="lax", secure=secure)

    def end(self, response: Response) -> None:
        response.delete_cookie(_COOKIE)
