"""Opens a user's file: decompresses it, and hands its text over as whole lines of UTF-8 that end in \\n."""

import bz2
import codecs
import glob
import gzip
import io
import lzma
import os
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import IO, Any, TypeAlias

from topk_train.data.featurizers.words import COLOUR_CODES
from topk_train.data.limits import MAX_LINE_BYTES
from topk_train.errors import UserError

Paths: TypeAlias = str | os.PathLike | Iterable[str | os.PathLike]

HEAD_BYTES = 1 << 16
BLOCK_BYTES = 1 << 22
_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"\xfd7zXZ\x00": lzma.open}
_DECOMPRESSORS |= {b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)}
# The mark of UTF-32 begins with that of UTF-16, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


def expand_paths(paths: Paths) -> list[Path]:
    """The files that a path, a glob or a list of them names. `-` is standard input."""
    found = []
    for pattern in [paths] if isinstance(paths, str | int | float | os.PathLike) else paths:
        name = os.path.expanduser(str(pattern))
        if os.path.isdir(name):
            raise UserError(f"{name} is a folder; name a file in it, or several with a glob: {os.path.join(name, '*')}")
        matches = [name] if name == "-" or os.path.exists(name) else sorted(glob.glob(name, recursive=True))
        files = [Path(match) for match in matches if not os.path.isdir(match)]
        if not files:
            raise UserError(f"{name}: no such file" + ("" if os.path.isabs(name) else f" in {os.getcwd()}"))
        found += files
    if not found:
        raise UserError("the list of files is empty; name at least one file")
    return found


class _Replayed(io.RawIOBase):
    """A stream with its first bytes put back, because a pipe cannot seek."""

    def __init__(self, start: bytes, rest: IO[bytes]) -> None:
        self._start, self._rest = io.BytesIO(start), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._start.readinto(buffer) or self._rest.readinto(buffer)  # type: ignore[attr-defined]


class Source:
    """One open file. Its start can be looked at freely; `blocks`, `lines` or `whole` then reads it, once."""

    def __init__(self, path: Path, stream: IO[bytes], encoding: str | None, compressed: bool) -> None:
        self.path = path
        self.is_plain_file = not compressed and str(path) != "-" and path.is_file()
        self._stream = stream
        self.head = self._read(HEAD_BYTES)
        self._encoding = self._find_encoding(encoding)
        self._unread_blocks = self._cut_into_blocks()
        self._seen_blocks: list[tuple[int, bytes]] = []

    def error(self, line: int | None, message: str) -> UserError:
        return UserError(f"{self.path}{'' if line is None else f', line {line}'}: {message}")

    @property
    def extension(self) -> str:
        suffixes = [suffix for suffix in self.path.suffixes if suffix.lower() not in (".gz", ".bz2", ".xz")]
        return suffixes[-1].lower() if suffixes else ""

    @cached_property
    def first_lines(self) -> list[str]:
        """Some whole lines from the start, for telling the format."""
        size = 0
        while size < HEAD_BYTES // 8 and (block := next(self._unread_blocks, None)):
            self._seen_blocks.append(block)
            size += len(block[1])
        start = b"".join(data for _, data in self._seen_blocks)
        return start.decode(errors="replace").split("\n")[:-1][:200]

    def blocks(self) -> Iterator[tuple[int, bytes]]:
        """Runs of whole lines, each with the number of its first line."""
        return chain(self._seen_blocks, self._unread_blocks)

    def lines(self) -> Iterator[tuple[int, str]]:
        """Numbered lines, without their endings."""
        return chain.from_iterable(enumerate(self.split_block(line, data), line) for line, data in self.blocks())

    def split_block(self, line: int, data: bytes) -> list[str]:
        try:
            return data.decode().split("\n")[:-1]
        except UnicodeDecodeError as error:
            raise self.error(
                line + data.count(b"\n", 0, error.start),
                f"byte 0x{data[error.start]:02x} is not UTF-8; save the file as UTF-8, or name its encoding, "
                "such as encoding=cp1252 for a file from Excel",
            ) from None

    def whole(self) -> Path | IO[bytes]:
        """Something seekable, for a binary format. Only a pipe or a compressed file is read into memory."""
        return self.path if self.is_plain_file else io.BytesIO(self.head + self._read(-1))

    def _read(self, size: int) -> bytes:
        try:
            return self._stream.read(size)
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise self.error(None, f"the file is damaged or cut short ({error}); copy or download it again") from None

    def _find_encoding(self, stated: str | None) -> str:
        for mark, encoding in _MARKS.items():
            if self.head.startswith(mark):
                return encoding
        if stated:
            return codecs.lookup(stated).name.removesuffix("-sig")
        even, odd = self.head[:200:2].count(0), self.head[1:200:2].count(0)
        if max(even, odd) > len(self.head[:200]) / 4 and min(even, odd) == 0:  # Only UTF-16 has every other byte 0.
            return "utf-16-le" if odd else "utf-16-be"
        return "utf-8"

    def _utf8_pieces(self) -> Iterator[bytes]:
        pieces = chain([self.head.removeprefix(codecs.BOM_UTF8)], iter(lambda: self._read(BLOCK_BYTES), b""))
        if self._encoding == "utf-8":
            yield from pieces
            return
        try:
            yield from (text.encode() for text in codecs.iterdecode(pieces, self._encoding))
        except UnicodeError as error:
            raise self.error(None, f"the file is not {self._encoding} ({error}); set encoding to its own") from None

    def _cut_into_blocks(self) -> Iterator[tuple[int, bytes]]:
        line, rest, ending = 1, b"", b""
        for piece in self._utf8_pieces():
            data = rest + piece
            # A lone \r ends lines only in a file that uses no \n, so that one inside a text cannot shift the rows.
            ending = ending or (b"\n" if b"\n" in data else b"\r" if b"\r" in data[:-1] else b"")
            cut = data.rfind(ending) + 1 if ending else 0
            if (data.find(ending) if cut else len(data)) > MAX_LINE_BYTES:
                raise self.error(line, f"the line is over the limit of {MAX_LINE_BYTES:,} bytes; write one row a line")
            block, rest = data[:cut], data[cut:]
            if block:
                block = self._tidied(block, ending)
                yield line, block
                line += block.count(b"\n")
        if rest := rest.removesuffix(b"\x1a"):  # DOS programs end a file with Ctrl-Z.
            yield line, self._tidied(rest.removesuffix(b"\n") + b"\n", ending)

    @staticmethod
    def _tidied(block: bytes, ending: bytes) -> bytes:
        if b"\r" in block:
            block = block.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n")
        if b"\x1b" in block:
            block = re.sub(COLOUR_CODES.pattern.encode(), b"", block)
        # Files that were joined with `cat` keep their byte-order marks.
        if not block.isascii():
            block = block.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")
        return block.replace(b"\r", b"\n") if ending == b"\r" else block


@contextmanager
def open_source(path: Path, encoding: str | None = None) -> Iterator[Source]:
    with ExitStack() as stack:
        try:
            raw = sys.stdin.buffer if str(path) == "-" else stack.enter_context(path.open("rb"))
            start = raw.read(10)
        except OSError as error:
            raise UserError(f"{path}: cannot read the file: {error.strerror}") from None
        stream: IO[bytes] = io.BufferedReader(_Replayed(start, raw))
        decompress = next((opener for magic, opener in _DECOMPRESSORS.items() if start.startswith(magic)), None)
        if decompress:
            stream = stack.enter_context(decompress(stream))
        yield Source(path, stream, encoding, compressed=decompress is not None)
