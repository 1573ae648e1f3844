"""File responses: reports, and folders as zip archives."""

import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, cast

from starlette.responses import Response, StreamingResponse

ReportFormat = Literal["html", "json"]
ZIP_RESPONSES: dict[int | str, dict[str, Any]] = {200: {"content": {"application/zip": {}}}}
REPORT_RESPONSES: dict[int | str, dict[str, Any]] = {200: {"content": {"text/html": {}, "application/json": {}}}}
_CHUNK_BYTES = 2**20
# A report's charts are drawn by its own scripts. The sandbox keeps them from acting as a page of this server.
_SANDBOX = {
    "Content-Security-Policy": "sandbox allow-scripts; default-src 'none'; img-src data:; "
    "style-src 'unsafe-inline'; script-src 'unsafe-inline'"
}


def report_response(folder: Any, form: ReportFormat) -> Response:
    content = (folder / f"report.{form}").read_bytes()
    return Response(content, media_type="text/html" if form == "html" else "application/json", headers=_SANDBOX)


def zip_response(folder: Any, files: Sequence[str], name: str) -> Response:
    """Streams the files as a zip archive, which unpacks into one folder called `name`."""
    headers = {"Content-Disposition": f'attachment; filename="{name}.zip"'}
    return StreamingResponse(_zip_chunks(folder, files, name), media_type="application/zip", headers=headers)


class _ChunkBuffer(list[bytes]):
    """A write-only file for `ZipFile`, from which the bytes written so far can be taken."""

    def write(self, chunk: bytes) -> int:
        self.append(bytes(chunk))
        return len(chunk)

    def flush(self) -> None:
        pass

    def take(self) -> bytes:
        content = b"".join(self)
        self.clear()
        return content


def _zip_chunks(folder: Any, files: Sequence[str], name: str) -> Iterator[bytes]:
    buffer = _ChunkBuffer()
    with zipfile.ZipFile(cast(Any, buffer), "w") as archive:
        for file in files:
            path = folder / file
            entry = zipfile.ZipInfo(f"{name}/{file}")
            entry.external_attr = 0o100644 << 16  # A regular file, rw-r--r--.
            source = path.open("rb") if isinstance(path, Path) else path.open_input()
            with source, archive.open(entry, "w", force_zip64=True) as member:
                while chunk := source.read(_CHUNK_BYTES):
                    member.write(chunk)
                    yield buffer.take()
    yield buffer.take()
