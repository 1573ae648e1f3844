"""Paths in object storage: a subset of pathlib on top of pyarrow's filesystems."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import parse_qsl

from offline_rl.errors import InputError, StorageError, suggestion
from offline_rl.secret_redaction import HIDDEN, hide_in_text

_S3_VARIABLES = {
    "access_key": ["AWS_ACCESS_KEY_ID"],
    "secret_key": ["AWS_SECRET_ACCESS_KEY"],
    "session_token": ["AWS_SESSION_TOKEN"],
    "endpoint_override": ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"],
    "region": ["AWS_REGION", "AWS_DEFAULT_REGION"],
}
_S3_QUERY_KEYS = ("endpoint_override", "region", "scheme", "anonymous")
_S3_ATTEMPTS = 5
_USER_ERROR_CODES = ("ACCESS_DENIED", "INVALID_ACCESS_KEY_ID", "SIGNATURE_DOES_NOT_MATCH", "NO_SUCH_BUCKET")

Options = tuple[tuple[str, str], ...]


@dataclass(frozen=True, order=True)
class RemotePath:
    store: str
    """The scheme and authority, such as `s3://bucket`."""
    key: str
    query: str = ""
    options: Options = field(default=(), compare=False)
    """Connection options. They are pickled with the path, so that a cluster's nodes need no configuration."""

    @classmethod
    def parse(cls, uri: str) -> "RemotePath":
        address, question_mark, query = uri.rpartition("?")
        # A question mark that starts no KEY=VALUE belongs to a glob.
        if not question_mark or "=" not in query.partition("/")[0]:
            address, query = uri, ""
        scheme, _, rest = address.partition("://")
        authority, _, key = rest.partition("/")
        scheme = scheme.lower()
        # A secret key may hold slashes, so this looks beyond the first.
        if re.match(r"[^/@:]*:(?!\d+(/|$))[^@]*@", rest):
            raise InputError(
                f"This {scheme}:// address holds a password, which would be stored with datasets and runs. "
                "Give it in the environment, as in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
        if scheme == "s3" and not authority:
            raise InputError(f"{uri} names no bucket. Write s3://BUCKET/FOLDER.")
        storage = os.environ.get("OFFLINE_RL_STORAGE", "")
        if HIDDEN in query and HIDDEN not in storage and storage.startswith(f"{scheme}://{authority}/"):
            query = cls.parse(storage).query
        options = _s3_options(query) if scheme == "s3" else ()
        return cls(f"{scheme}://{authority}", "", query, options) / key

    def __str__(self) -> str:
        return hide_in_text(_with_query(f"{self.store}/{self.key}", self.query))

    def __repr__(self) -> str:
        return f"RemotePath({str(self)!r})"

    def __truediv__(self, name: str) -> "RemotePath":
        return replace(self, key="/".join(part for part in f"{self.key}/{name}".split("/") if part))

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> "RemotePath":
        return replace(self, key=self.key.rpartition("/")[0])

    def with_suffix(self, suffix: str) -> "RemotePath":
        return self.parent / (self.name.removesuffix(self.suffix) + suffix)

    @property
    def replaces_atomically(self) -> bool:
        """False on Azure, where Arrow empties a blob before it writes it."""
        return not self.store.startswith(("abfs://", "abfss://", "az://"))

    def resolve(self) -> "RemotePath":
        return self

    @contextmanager
    def _filesystem(self) -> Iterator[tuple[Any, str]]:
        """Yields the Arrow filesystem and the path within it. Errors in the block are re-raised naming this path."""
        try:
            filesystem, root = _connect(self.store, self.query, self.options)
            yield filesystem, "/".join(part for part in (root, self.key) if part) or "/"
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self)) from None
        except (OSError, ValueError) as error:
            if isinstance(error, InputError):
                raise
            if isinstance(error, ValueError) or any(code in str(error) for code in _USER_ERROR_CODES):
                raise InputError(f"Cannot use {self}. Check the address and your credentials. {error}") from None
            raise StorageError(f"Cannot reach {self}: {error}") from None

    def _file_type(self) -> str:
        with self._filesystem() as (filesystem, path):
            return str(filesystem.get_file_info(path).type.name)

    def exists(self) -> bool:
        return self._file_type() != "NotFound"

    def is_file(self) -> bool:
        return self._file_type() == "File"

    def is_dir(self) -> bool:
        return self._file_type() == "Directory"

    def _listing(self, recursive: bool) -> list[tuple["RemotePath", bool]]:
        """Each entry's path, and whether it is a file."""
        from pyarrow.fs import FileSelector

        with self._filesystem() as (filesystem, path):
            infos = filesystem.get_file_info(FileSelector(path, allow_not_found=True, recursive=recursive))
        return [(self / info.path.removeprefix(path), info.is_file) for info in infos]

    def iterdir(self) -> Iterator["RemotePath"]:
        return (path for path, _ in self._listing(recursive=False))

    def files(self) -> list["RemotePath"]:
        """All files under this path, recursively."""
        return [path for path, is_file in self._listing(recursive=True) if is_file]

    def mkdir(self, *, parents: bool = False, exist_ok: bool = False) -> None:
        """Creates the folder and its parents. Does nothing on S3 and GCS, where folders are only key prefixes."""
        with self._filesystem() as (filesystem, path):
            if filesystem.type_name not in ("s3", "gcs"):
                filesystem.create_dir(path)

    def open_input(self) -> Any:
        with self._filesystem() as (filesystem, path):
            return filesystem.open_input_file(path)

    def read_bytes(self) -> bytes:
        with self._filesystem() as (filesystem, path), filesystem.open_input_file(path) as file:
            return bytes(file.read())

    def read_text(self) -> str:
        return self.read_bytes().decode()

    def write_bytes(self, content: bytes | memoryview) -> None:
        """The object becomes visible only once it is complete."""
        with self._filesystem() as (filesystem, path), filesystem.open_output_stream(path, compression=None) as file:
            file.write(content)

    def download(self, destination: os.PathLike[str]) -> None:
        import pyarrow as pa

        with self.open_input() as source, pa.OSFile(os.fspath(destination), "wb") as target:
            while True:
                with self._filesystem():
                    chunk = source.read(16 * 2**20)
                if not chunk:
                    return
                target.write(chunk)

    def copy_within_store(self, destination: "RemotePath") -> None:
        with destination._filesystem() as (_, target), self._filesystem() as (filesystem, path):
            filesystem.copy_file(path, target)

    def unlink(self, *, missing_ok: bool = False) -> None:
        try:
            with self._filesystem() as (filesystem, path):
                filesystem.delete_file(path)
        except FileNotFoundError:
            if not missing_ok:
                raise

    def rmdir(self) -> None:
        if self.files():
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), str(self))
        self.remove_tree()

    def remove_tree(self) -> None:
        with suppress(FileNotFoundError), self._filesystem() as (filesystem, path):
            filesystem.delete_dir(path)


def _with_query(address: str, query: str) -> str:
    return f"{address}?{query}" if query else address


def _s3_options(query: str) -> Options:
    from_query = dict(parse_qsl(query))
    if unknown_keys := from_query.keys() - _S3_QUERY_KEYS:
        key = next(iter(unknown_keys))
        raise InputError(f"An s3:// address has no option {key!r}. {suggestion(key, _S3_QUERY_KEYS)}")
    # Reversed, so that the first variable that is set wins.
    from_environment = {
        key: os.environ[name] for key, names in _S3_VARIABLES.items() for name in reversed(names) if os.getenv(name)
    }
    return tuple(sorted((from_environment | from_query).items()))


@lru_cache(maxsize=32)
def _connect(store: str, query: str, options: Options) -> tuple[Any, str]:
    from pyarrow import fs

    scheme, _, bucket = store.partition("://")
    if HIDDEN in query:
        raise InputError(
            f"The credentials for {store} were not stored. Give them in OFFLINE_RL_STORAGE or the address."
        )
    if scheme != "s3":
        filesystem, root = fs.FileSystem.from_uri(_with_query(f"{store}/", query))
        return filesystem, root.rstrip("/")
    arguments: dict[str, Any] = dict(options)
    if arguments.pop("anonymous", "").lower() in ("1", "true"):
        arguments = {key: value for key, value in arguments.items() if key in _S3_QUERY_KEYS} | {"anonymous": True}
    # A bucket on AWS may be in another region than the user's default, which is only the fallback.
    if "endpoint_override" not in arguments and "region" not in dict(parse_qsl(query)):
        try:
            arguments["region"] = fs.resolve_s3_region(bucket)
        except OSError:
            if "region" not in arguments:
                raise
    retries = fs.AwsStandardS3RetryStrategy(max_attempts=_S3_ATTEMPTS)
    return fs.S3FileSystem(**{"region": "us-east-1"} | arguments, retry_strategy=retries), bucket
