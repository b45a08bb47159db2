"""ARFF, as Weka, Mulan and MEKA write it, through liac-arff."""

import re
from collections.abc import Iterator
from dataclasses import replace
from html import unescape
from pathlib import Path

from topk_train.data.reading.formats.records import Table, frame_of, in_batches
from topk_train.data.reading.frames import Frame
from topk_train.data.reading.options import ReadOptions, Request
from topk_train.data.reading.source import Source
from topk_train.errors import UserError

_NUMERIC = ("NUMERIC", "REAL", "INTEGER", ["0", "1"])


def find_xml(path: Path) -> Path | None:
    """The file in which Mulan lists the label columns: yeast.xml beside yeast-train.arff."""
    beside = path.parent.glob("*.xml") if ".arff" in path.name.lower() else ()
    return max((xml for xml in beside if path.name.startswith(xml.stem)), key=lambda xml: len(xml.name), default=None)


def _declared_labels(source: Source, relation: str, names: list[str]) -> list[str]:
    if count := re.search(r"-C +(-?\d{1,9})", relation):  # MEKA counts them in the relation's name.
        return names[: int(count[1])] if int(count[1]) > 0 else names[int(count[1]) :]
    xml = " ".join(line for _, line in Source(path, None, None).lines()) if (path := find_xml(source.path)) else ""
    return [unescape(name) for _, name in re.findall(r"""<label\s+name\s*=\s*(["'])(.*?)\1""", xml)]


def _frames(source: Source, request: Request, options: ReadOptions, is_sparse: bool) -> Iterator[Frame]:
    """Each attribute is a column, but in a file of sparse rows the numeric inputs become one column of features."""
    import arff

    reached = [0]
    try:
        lines = (reached.__setitem__(0, number) or line for number, line in source.lines())
        content = arff.load(lines, return_type=arff.LOD_GEN if is_sparse else arff.DENSE_GEN)
        names, kinds = zip(*content["attributes"], strict=True)
        if not (options.label_column or options.label_columns):
            options = replace(options, label_columns=_declared_labels(source, content["relation"], list(names)))
            request.options = replace(request.options, label_columns=options.label_columns)
        labels = set(map(str.lower, options.label_columns or [options.label_column or "class"]))
        own = {at: name for at, name in enumerate(names) if name.lower() in labels or kinds[at] not in _NUMERIC}
        # A sparse row leaves out each 0, and each first value of a nominal attribute.
        omitted = {place: kinds[place][0] if isinstance(kinds[place], list) else 0 for place in own}
        rows = (
            {name: row.pop(place, omitted[place]) for place, name in own.items()} | {"features": row}
            if is_sparse
            else dict(zip(names, row, strict=True))
            for row in content["data"]
        )
        for batch in in_batches((reached[0], row, 16 * len(row)) for row in rows):
            yield frame_of(batch, source)
    except UserError:
        raise
    except (arff.ArffException, ValueError, IndexError, OverflowError) as error:
        raise source.error(reached[0], f"cannot read it as ARFF ({type(error).__name__}); mend the line") from None


def open_table(source: Source, request: Request) -> Table:
    is_sparse = any(line.lstrip().startswith("{") for _, line in source.lines())
    return Table(source, lambda _: _frames(source, request, request.options, is_sparse))
