"""`data=wordnet`: given a synset's lemmas and gloss, find its hypernyms, or every synset that it points to."""

import hashlib
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from topk_train.data.assembly import FeatureOptions, KnownLabels, ModelStart, assemble, sort_options
from topk_train.data.cache import cached
from topk_train.data.chunk import Chunk, LabelRows
from topk_train.data.dataset import Dataset
from topk_train.data.sets.wordnet_files import FILES, Synset, find_database, read_synsets
from topk_train.data.splitting import SplitOptions
from topk_train.data.summary import log_summary
from topk_train.data.texts import Texts
from topk_train.errors import UserError

_HYPERNYM_POINTERS = ("@", "@i")


class _Row(NamedTuple):
    name_hash: int  # It shuffles the rows, and picks the test rows.
    text: str
    labels: list[str]


def _rows(synsets: list[Synset], task: str) -> Iterator[_Row]:
    for synset in synsets:
        pointers = zip(synset.symbols, synset.targets, strict=True)
        labels = {name for symbol, name in pointers if task == "related" or symbol in _HYPERNYM_POINTERS}
        labels.discard(synset.name)
        if labels:
            yield _Row(int(hashlib.sha256(synset.name.encode()).hexdigest()[:12], 16), synset.text, sorted(labels))


def _read_task(folder: Path, task: str, use_label_texts: bool) -> tuple[Chunk, Chunk, KnownLabels]:
    """The training rows, the test rows, and every label that a row of either has."""
    synsets = read_synsets(folder)
    rows = sorted(_rows(synsets, task))
    train = [row for row in rows if row.name_hash % 5 != 0]
    test = [row for row in rows if row.name_hash % 5 == 0]
    names = {name for row in rows for name in row.labels}
    texts = {synset.name: synset.text for synset in synsets if synset.name in names} if use_label_texts else {}

    def chunk(part: list[_Row]) -> Chunk:
        return Chunk(Texts.of(row.text for row in part), LabelRows.of([row.labels for row in part]))

    return chunk(train), chunk(test), KnownLabels(sorted(names), texts)


def load_wordnet(
    task: str = "related",
    root: str | None = None,
    *,
    seed: int = 0,
    use_label_texts: bool = False,
    cache: bool = True,
    start: ModelStart | None = None,
    **options: Any,
) -> Dataset:
    """Load WordNet 3.0 as texts whose labels are synsets. A fifth of the rows, chosen by their names, test.

    Args:
        task: related (every synset that a row points to) or hypernym.
        root: The folder of WordNet's files. By default the system's, or else a download.
        seed: Changes nothing, so that all runs validate on the same rows.
        use_label_texts: Give each label its synset's lemmas and gloss. Only for task=hypernym.
        cache: Keep the parsed data under `data_root()`.
        start: A trained model to continue from.
        **options: The fields of `SplitOptions` and `FeatureOptions`.
    """
    if task not in ("related", "hypernym"):
        raise UserError(f"task must be related or hypernym; got {task!r}")
    if use_label_texts and task == "related":
        raise UserError(
            "use_label_texts needs task=hypernym: most related links go both ways, so a row that matches its own "
            "label text would be given the answer"
        )
    splitting, featurizing = sort_options(options, SplitOptions, FeatureOptions)
    if splitting.key_column:
        raise UserError("WordNet has no columns for group_column or time_column")
    folder = find_database(root)

    def build() -> Dataset:
        train, test, known = _read_task(folder, task, use_label_texts)
        return assemble(
            train, None, test, known=known, splitting=splitting, featurizing=featurizing, read_options={}, start=start
        )

    settings = ["wordnet", task, use_label_texts, asdict(splitting), asdict(featurizing)]
    dataset = cached(build, [folder / name for name in FILES], settings) if cache and start is None else build()
    log_summary(dataset)
    return dataset
