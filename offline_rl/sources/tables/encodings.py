"""Detects the encoding of text files, and converts them to UTF-8."""

import codecs
import re
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import chardet

from offline_rl.cures import cure
from offline_rl.errors import InputError
from offline_rl.formatting import listing
from offline_rl.sources.files import SourceFile

_AUTO_DETECTED = ("utf-8", "utf-8-sig", "utf-16", "cp1252")
_OTHER_CANDIDATES = ("cp1251", "cp1253", "cp1255", "cp1256", "cp874", "cp932", "cp949", "gb18030", "big5")
"""A log has too few words to be sure of one of these, but enough to doubt Windows-1252."""
_BLOCK_BYTES = 2**20
_HEADER_BYTES = 28
_MAX_SAMPLE_CELLS = 200


def as_utf8(file: SourceFile, encoding: str | None, scratch: Path) -> tuple[SourceFile, list[str]]:
    """Returns the file or a UTF-8 copy. If it was guessed to be Windows-1252, a warning shows the affected words."""
    cells = _non_ascii_cells(file)
    name = encoding or _guess_encoding(file, cells)
    if codecs.lookup(name).name in ("utf-8", "utf-8-sig"):
        return file, []
    try:
        with (
            file.path.open(encoding=name, newline="") as text,
            tempfile.NamedTemporaryFile("w", encoding="utf-8", newline="", dir=scratch, delete=False) as copy,
        ):
            shutil.copyfileobj(text, copy)
    except UnicodeError as error:
        raise not_in_encoding(file, name, error) from None
    converted = replace(file, path=Path(copy.name))
    if encoding or name != "cp1252":
        return converted, []
    words = [repr(cell.decode()) for cell in _non_ascii_cells(converted)]
    advice = f"If that is wrong, pass {cure(encoding=...)}."
    return converted, [f"Read as Windows-1252, which gives {listing(words, 5)}. {advice}"]


def not_in_encoding(file: SourceFile, encoding: str, cause: object) -> InputError:
    advice = f"Pass {cure(encoding=...)} with its name, such as cp1251 or shift_jis."
    return InputError(f"{file.name} is not in {encoding} ({cause}). {advice}")


def _non_ascii_cells(file: SourceFile) -> list[bytes]:
    """Returns the first non-ASCII cells, wherever they are. The numbers around them would swamp the detector."""
    with file.path.open("rb") as stream:
        blocks = iter(lambda: stream.read(_BLOCK_BYTES) + stream.readline(_BLOCK_BYTES), b"")
        block = next((block for block in blocks if not block.isascii()), b"")
    return list(dict.fromkeys(cell for cell in re.split(rb"[,;\t\r\n]", block) if not cell.isascii()))[
        :_MAX_SAMPLE_CELLS
    ]


def _guess_encoding(file: SourceFile, cells: list[bytes]) -> str:
    if not cells:
        return "utf-8"
    header = re.split(rb"[\x80-\xff]", file.head(_HEADER_BYTES))[0]
    sample = b" ".join([*re.findall(rb"[A-Za-z]+", header), *cells, b""])
    detected = chardet.detect(sample, include_encodings=[*_AUTO_DETECTED, *_OTHER_CANDIDATES])["encoding"]
    if detected is None or (name := codecs.lookup(detected).name) not in _AUTO_DETECTED:
        raise not_in_encoding(file, "UTF-8, UTF-16 or Windows-1252", f"it may be {detected or 'no text at all'}")
    return name
