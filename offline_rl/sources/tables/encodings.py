"""Text files as UTF-8."""

import codecs
import re
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import chardet

from offline_rl.errors import InputError
from offline_rl.formatting import listing
from offline_rl.sources.files import SourceFile

_WITHOUT_A_FLAG = ("utf-8", "utf-8-sig", "utf-16", "cp1252")
_RIVALS = ("cp1251", "cp1253", "cp1255", "cp1256", "cp874", "cp932", "cp949", "gb18030", "big5")
"""A log has too few words to be sure of one of these, but enough to doubt Windows-1252."""
_BLOCK_BYTES, _HEADER_BYTES, _MOST_CELLS = 2**20, 28, 200


def as_utf8(file: SourceFile, encoding: str | None, scratch: Path) -> tuple[SourceFile, list[str]]:
    """The file or a copy, and for a copy in a guessed encoding, the words that depend on the guess."""
    cells = _cells_beyond_ascii(file)
    name = encoding or _guess(file, cells)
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
    words = [repr(cell.decode()) for cell in _cells_beyond_ascii(converted)]
    return converted, [f"Read as Windows-1252, which gives {listing(words, 5)}. If that is wrong, pass --encoding."]


def not_in_encoding(file: SourceFile, encoding: str, cause: object) -> InputError:
    return InputError(f"{file.name} is not in {encoding} ({cause}). Name its encoding, as in --encoding cp1251.")


def _cells_beyond_ascii(file: SourceFile) -> list[bytes]:
    """The first ones, wherever they come. Numbers would only drown them."""
    with file.path.open("rb") as stream:
        blocks = iter(lambda: stream.read(_BLOCK_BYTES) + stream.readline(_BLOCK_BYTES), b"")
        block = next((block for block in blocks if not block.isascii()), b"")
    return list(dict.fromkeys(cell for cell in re.split(rb"[,;\t\r\n]", block) if not cell.isascii()))[:_MOST_CELLS]


def _guess(file: SourceFile, cells: list[bytes]) -> str:
    if not cells:
        return "utf-8"
    header = re.split(rb"[\x80-\xff]", file.head(_HEADER_BYTES))[0]
    sample = b" ".join([*re.findall(rb"[A-Za-z]+", header), *cells, b""])
    found = chardet.detect(sample, include_encodings=[*_WITHOUT_A_FLAG, *_RIVALS])["encoding"]
    if found is None or (name := codecs.lookup(found).name) not in _WITHOUT_A_FLAG:
        raise not_in_encoding(file, "UTF-8, UTF-16 or Windows-1252", f"it may be {found or 'no text at all'}")
    return name
