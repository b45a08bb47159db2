"""Opens a user's file: decompresses it, and hands its text over as whole lines of UTF-8 that end in \\n."""

import bz2
import codecs
import glob
import gzip
import io
import json
import lzma
import os
import re
import shutil
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any, TypeAlias

import numpy as np

from topk_train.data.limits import MAX_LINE_BYTES
from topk_train.errors import UserError

Paths: TypeAlias = str | os.PathLike | Iterable[str | os.PathLike]

HEAD_BYTES = 1 << 15
BLOCK_BYTES = 1 << 21
_DECOMPRESSORS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"\xfd7zXZ\x00": lzma.open}
_DECOMPRESSORS |= {b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)}


def expand_paths(paths: Paths, folders: bool = False) -> list[Path]:
    """The files that a path, a glob or a list of them names. `-` is standard input. `folders` admits named folders."""
    found: list[Path] = []
    for pattern in [paths] if isinstance(paths, str | int | float | os.PathLike) else paths:
        name = os.path.expanduser(str(pattern))
        if os.path.isdir(name) and not folders:
            raise UserError(f"{name} is a folder; name a file in it, or several with a glob: {os.path.join(name, '*')}")
        is_literal = name == "-" or os.path.exists(name)
        matches = [name] if is_literal else [one for one in glob.glob(name, recursive=True) if not os.path.isdir(one)]
        if not matches:
            raise UserError(f"{name}: no such file" + ("" if os.path.isabs(name) else f" in {os.getcwd()}"))
        found += map(Path, sorted(matches))
    if not found:
        raise UserError("the list of files is empty; name at least one file")
    return found


def count_lines(data: bytes) -> int:
    """NumPy counts them several times faster than `bytes.count` does."""
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))


def _tidied(data: bytes) -> bytes:
    """With \\n for CRLF, and without the byte-order marks that lines start with where files were joined."""
    if b"\r" in data:
        data = data.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n")
    if codecs.BOM_UTF8[0] in data:
        data = data.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")
    return data


class _Replayed(io.RawIOBase):
    """A pipe from its start again. What has been read comes from `copy`, which gets the rest too if `keeps`."""

    def __init__(self, copy: IO[bytes], pipe: IO[bytes], keeps: bool) -> None:
        self._copy, self._read_pipe, self._keeps = copy, getattr(pipe, "read1", pipe.read), keeps
        copy.seek(0)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not (data := self._copy.read(len(buffer))) and (data := self._read_pipe(len(buffer))) and self._keeps:
            self._copy.write(data)
        buffer[: len(data)] = data
        return len(data)


class Source:
    """One file, which can be read any number of times. `stream` stands in for a path that cannot be opened again."""

    def __init__(self, path: Path, stream: IO[bytes] | None, encoding: str | None, compressed: bool = False) -> None:
        self.path, self.encoding, self._pipe, self._decompress = path, encoding, stream, None
        self.files = ExitStack()  # the temporary copies
        self._copy = stream and self.temporary_file()
        self.is_pipe, self.is_last_pass = stream is not None, False  # The last pass leaves no copy of a pipe.
        self.bytes_read = 0  # by the latest pass over the text
        start = self._read_head()
        self._decompress = next((opener for magic, opener in _DECOMPRESSORS.items() if start.startswith(magic)), None)
        self.is_plain_file = not (compressed or stream or self._decompress)
        self.head = self._read_head() if self._decompress else start

    def _read_head(self) -> bytes:
        if self.path.is_dir():
            return b""
        with self._bytes() as file:
            return file.read(HEAD_BYTES)

    def error(self, line: int | None, message: str) -> UserError:
        return UserError(f"{self.path}{'' if line is None else f', line {line}'}: {message}")

    def temporary_file(self) -> IO[bytes]:
        return self.files.enter_context(SpooledTemporaryFile(BLOCK_BYTES))

    @property
    def extension(self) -> str:
        suffixes = [suffix for suffix in self.path.suffixes if suffix.lower() not in (".gz", ".bz2", ".xz")]
        return suffixes[-1].lower() if suffixes else ""

    @contextmanager
    def _bytes(self) -> Iterator[IO[bytes]]:
        try:
            pipe = _Replayed(self._copy, self._pipe, not self.is_last_pass) if self._pipe and self._copy else None
            with io.BufferedReader(pipe) if pipe else self.path.open("rb") as file:
                yield self._decompress(file) if self._decompress else file
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            if getattr(error, "strerror", None):
                raise self.error(None, f"cannot read the file: {error.strerror}") from None  # type: ignore[union-attr]
            raise self.error(None, f"the file is damaged or cut short ({error}); copy or download it again") from None

    def holds(self, byte: bytes) -> bool:
        """Whether the byte is anywhere in the file, which is far quicker to tell than what the text holds."""
        with self._bytes() as file:
            return any(byte in block for block in iter(lambda: file.read(BLOCK_BYTES), b""))

    def _utf8(self, size: int) -> Iterator[bytes]:
        """The text in pieces of up to about `size`. A pipe gives what has arrived. `decode` checks the UTF-8."""
        marked = json.detect_encoding(self.head)  # The standard library's reader of byte-order marks.
        encoding = codecs.lookup(self.encoding or marked).name
        if marked != "utf-8" and encoding[:5] != marked[:5]:
            raise self.error(1, f"a byte-order mark says {marked}, but encoding={self.encoding}; leave the option out")
        with self._bytes() as file:
            pieces = iter(partial(file.read1 if self.is_pipe and not self._decompress else file.read, size), b"")  # type: ignore[attr-defined]
            try:
                yield from pieces if "utf-8" in encoding else map(str.encode, codecs.iterdecode(pieces, encoding))
            except UnicodeError as error:
                raise self.error(None, f"the file is not {encoding} ({error}); set encoding to its own") from None

    def _cut(self, size: int) -> Iterator[bytes]:
        """The text in pieces that end where a line does, or in a line that is over the limit, between characters."""
        # A lone \r ends lines only where most do, so that one inside a text cannot shift the rows.
        ending, rest = b"\r" if self.head.count(b"\r") > 2 * self.head.count(b"\n") else b"\n", bytearray()
        for piece in self._utf8(size):
            if ending == b"\r":
                piece = piece.removeprefix(b"\n" * (not rest)).replace(b"\r\n", b"\r").replace(b"\r", b"\n")
            cut = 0 if len(self.head) < min(size, HEAD_BYTES) else piece.rfind(b"\n") + 1  # A short file stays whole.
            if not cut and len(rest) > MAX_LINE_BYTES:
                cut = next((at for at, byte in enumerate(piece) if at and not 0x80 <= byte < 0xC0), 0)
            if cut:
                yield _tidied(b"".join([rest, memoryview(piece)[:cut]]))
                rest.clear()
            rest += piece[cut:]
        yield _tidied(bytes(rest)).removesuffix(b"\x1a")  # DOS programs end a file with Ctrl-Z.

    @cached_property
    def first_lines(self) -> list[str]:
        """Some lines from the start, for telling the format."""
        start = b""
        for piece in self._cut(HEAD_BYTES):
            if len(start := start + piece) > HEAD_BYTES // 8:
                break
        return start.decode(errors="replace").removesuffix("\n").split("\n", 200)[:200]

    def pieces(self) -> Iterator[tuple[int, bytes]]:
        """As `blocks`, but a line may be of any length, and go on in the next piece."""
        line, self.bytes_read = 1, 0
        for data in filter(None, self._cut(BLOCK_BYTES)):
            self.bytes_read += len(data)
            yield line, data
            line += count_lines(data)

    def blocks(self) -> Iterator[tuple[int, bytes]]:
        """Runs of whole lines, each with the number of its first line."""
        for line, data in self.pieces():
            if len(data) > MAX_LINE_BYTES and (long := re.search(b"(?m)^.{%d}." % MAX_LINE_BYTES, data)):
                line += data.count(b"\n", 0, long.start())
                raise self.error(line, f"the line is over the limit of {MAX_LINE_BYTES:,} bytes; write one row a line")
            yield line, data if data.endswith(b"\n") else data + b"\n"

    def lines(self) -> Iterator[tuple[int, str]]:
        """Numbered lines, without their endings."""
        return chain.from_iterable(enumerate(self.split_block(line, data), line) for line, data in self.blocks())

    def decode(self, line: int, data: bytes) -> str:
        """The text of bytes that start on this line."""
        try:
            return data.decode()
        except UnicodeDecodeError as error:
            fix = "save the file as UTF-8, or name its encoding, such as encoding=cp1252 for a file from Excel"
            line += data.count(b"\n", 0, error.start)
            raise self.error(line, f"byte 0x{data[error.start]:02x} is not UTF-8; {fix}") from None

    def split_block(self, line: int, data: bytes) -> list[str]:
        return self.decode(line, data).split("\n")[:-1]

    def whole(self) -> Path | IO[bytes]:
        """Something seekable, for a binary format. A pipe or a compressed file is copied to a temporary file."""
        if self.is_plain_file:
            return self.path
        with self._bytes() as file:
            shutil.copyfileobj(file, copy := self.temporary_file())
        copy.seek(0)
        return copy


@contextmanager
def open_source(path: Path, encoding: str | None = None) -> Iterator[Source]:
    with ExitStack() as stack:
        pipe: IO[bytes] | None = sys.stdin.buffer if str(path) == "-" else None
        if path.is_fifo() or path.is_char_device():
            pipe = stack.enter_context(path.open("rb"))
        source = Source(path, pipe, encoding)
        with source.files:
            yield source
