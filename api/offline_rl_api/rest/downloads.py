"""Answers that are files: reports, and folders as zip archives."""

import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, cast

from starlette.responses import Response, StreamingResponse

Form = Literal["html", "json"]
ZIP: dict[int | str, dict[str, Any]] = {200: {"content": {"application/zip": {}}}}
REPORT: dict[int | str, dict[str, Any]] = {200: {"content": {"text/html": {}, "application/json": {}}}}
_CHUNK_BYTES = 2**20
_NO_SCRIPTS = {"Content-Security-Policy": "default-src 'none'; img-src data:; style-src 'unsafe-inline'"}


def report_in(folder: Any, form: Form) -> Response:
    content = (folder / f"report.{form}").read_bytes()
    return Response(content, media_type="text/html" if form == "html" else "application/json", headers=_NO_SCRIPTS)


def zipped(folder: Any, files: Sequence[str], name: str) -> Response:
    """Streamed. It unpacks into one folder of that name."""
    headers = {"Content-Disposition": f'attachment; filename="{name}.zip"'}
    return StreamingResponse(_chunks(folder, files, name), media_type="application/zip", headers=headers)


class _Outbox(list[bytes]):
    def write(self, chunk: bytes) -> int:
        self.append(bytes(chunk))
        return len(chunk)

    def flush(self) -> None:
        pass

    def take(self) -> bytes:
        content, self[:] = b"".join(self), []
        return content


def _chunks(folder: Any, files: Sequence[str], name: str) -> Iterator[bytes]:
    outbox = _Outbox()
    with zipfile.ZipFile(cast(Any, outbox), "w") as archive:
        for file in files:
            path, entry = folder / file, zipfile.ZipInfo(f"{name}/{file}")
            entry.external_attr = 0o100644 << 16
            source = path.open("rb") if isinstance(path, Path) else path.open_input()
            with source, archive.open(entry, "w", force_zip64=True) as member:
                while chunk := source.read(_CHUNK_BYTES):
                    member.write(chunk)
                    yield outbox.take()
    yield outbox.take()
