"""A folder of documents, one a file. Their labels stand in a file beside each, or else are their subfolders' names."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from topk_train.data.reading.formats.records import Table, in_batches
from topk_train.data.reading.frames import Frame
from topk_train.data.reading.options import Request
from topk_train.data.reading.source import Source
from topk_train.errors import UserError

DOCUMENTS, LABEL_FILES = (".txt", ".md"), (".tsv", ".key", ".labels", ".lab")


def files_in(folder: Path) -> list[Path]:
    """The documents and their files of labels, at any depth. Hidden files are left out."""
    paths = (path for path in folder.rglob("*") if path.suffix.lower() in DOCUMENTS + LABEL_FILES and path.is_file())
    return sorted(path for path in paths if not any(part.startswith(".") for part in path.relative_to(folder).parts))


def _lines(path: Path, request: Request) -> list[str]:
    return [line for _, line in Source(path, None, request.options.encoding).lines()]


def _records(folder: Path, request: Request, with_text: bool) -> Iterator[tuple[Any, dict[str, Any], int]]:
    files = files_in(folder)
    beside = {path.with_suffix(""): path for path in files if path.suffix.lower() in LABEL_FILES}
    if not (documents := [path for path in files if path.suffix.lower() in DOCUMENTS]):
        raise UserError(f"{folder} is a folder with no .txt file; name a file in it, or several with {folder / '*'}")
    for path in documents:
        name, labels = path.relative_to(folder), []
        if request.need_labels and path.with_suffix("") in beside:
            labels = [line.partition("\t")[0] for line in _lines(beside[path.with_suffix("")], request)]
        elif request.need_labels and not (labels := [] if beside else list(name.parts[:-1][:1])):
            raise UserError(
                f"{folder} is a folder of documents, but {name} has no labels; write them in {name.with_suffix('.tsv')}"
                f", one a line. If each file holds many rows, name them with a glob: {folder / '*'}"
            )
        text = "\n".join(_lines(path, request)) if with_text else ""
        yield path, {"id": os.fsencode(name).decode(errors="replace"), "text": text, "labels": labels}, len(text)


def open_table(source: Source, request: Request) -> Table:
    def frames(wanted: Any) -> Iterator[Frame]:
        for batch in in_batches(_records(source.path, request, wanted("text"))):
            yield Frame.from_records([record for _, record in batch], [str(path) for path, _ in batch].__getitem__)

    return Table(source, frames, may_be_kept=False)
