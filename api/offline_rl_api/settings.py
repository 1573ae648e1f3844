"""The service's settings, from the flags of `serve` and the token's environment variable."""

import ipaddress
import os
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ByteSize, Field, ValidationError

import offline_rl as orl

TOKEN_VARIABLE = "OFFLINE_RL_TOKEN"
_MIN_TOKEN_LENGTH = 16


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class ServiceSettings(BaseModel, frozen=True):
    """The flags of `serve`, which declares their defaults."""

    host: str
    port: int
    token: str | None = Field(repr=False)
    roots: list[str]
    modules: list[str]
    max_running: int
    max_queued: int
    max_body: ByteSize
    max_upload: ByteSize
    upload_room: ByteSize
    max_expansion: int

    @classmethod
    def from_flags(cls, **flags: Any) -> Self:
        try:
            # Taken out of the environment, so that no job inherits it.
            settings = cls(token=os.environ.pop(TOKEN_VARIABLE, "").strip() or None, **flags)
        except ValidationError as error:
            problem = error.errors()[0]
            flag = str(problem["loc"][0]).replace("_", "-")
            raise orl.InputError(f"--{flag} is {problem['input']!r}. Write a size like 500MB or 2GB.") from None
        settings._check()
        return settings

    def _check(self) -> None:
        if self.token is None and not is_loopback(self.host):
            raise orl.InputError(
                f"On {self.host or 'every address'}, other machines could use the service. Set {TOKEN_VARIABLE} to a "
                "secret first, such as the output of `openssl rand -hex 24`."
            )
        if self.token is not None and (len(self.token) < _MIN_TOKEN_LENGTH or not self.token.isascii()):
            raise orl.InputError(f"{TOKEN_VARIABLE} must have at least {_MIN_TOKEN_LENGTH} characters, all ASCII.")
        for root in self.roots:
            if (root.endswith("://") and root not in ("d4rl://", "minari://", "hf://")) or root.startswith("file://"):
                raise orl.InputError(f"--allow-root {root} must be a folder, or a URI with a bucket.")
            if "://" not in root and not (root and Path(root).expanduser().is_dir()):
                raise orl.InputError(f"--allow-root {root} is not a folder.")
