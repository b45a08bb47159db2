"""The reranker: its sources of evidence, its networks, and their saved form."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from topk_train.data.dataset import Dataset, Split
from topk_train.data.features import LARGE_BYTES, Features
from topk_train.data.machine import in_threads
from topk_train.data.rows import join_rows
from topk_train.models.reranking.network import Ensemble
from topk_train.models.reranking.pool import FIRST_STAGE_COLUMNS, FirstStageOutput, Pool, gather_pool
from topk_train.models.reranking.source import RowContent, Source, load_arrays, save_arrays
from topk_train.models.reranking.sources.neighbours import Neighbours
from topk_train.models.reranking.sources.sentences import Sentences
from topk_train.plugins import module_for

DEFAULT_SOURCES = ("neighbours", "centroids", "cues", "names", "companions")
NETWORKS_FOLDER = "networks"


def source_class(kind: object) -> type[Source]:
    return module_for("topk_train.models.reranking.sources", kind, "source of evidence").SOURCE


def build_sources(dataset: Dataset, sentence_encoder: Any = None) -> list[Source]:
    """The sources that have something to work with in `dataset`. See `load_sentence_encoder` for the encoder."""
    # On large data each source needs hundreds of megabytes while it is built, so they take turns.
    each = map if dataset.train.features.nbytes >= LARGE_BYTES else in_threads
    built = list(each(lambda source: source.build(dataset), list(map(source_class, DEFAULT_SOURCES))))
    built.append(Sentences.build(dataset, sentence_encoder))
    return [source for source in built if source is not None]


def order_pool(pool: Pool, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's scores and ids, best first, and padded with -inf and -1. A tie keeps the first stage's order."""
    # A blind row has no evidence. It keeps the first stage's scores, in column 0, which name the commonest labels.
    scores = np.where(pool.is_blind[:, None], pool.evidence[..., 0], scores)
    scores[pool.ids < 0] = -np.inf
    order = np.argsort(-scores, axis=1, kind="stable")
    return np.take_along_axis(scores, order, axis=1), np.take_along_axis(pool.ids, order, axis=1)


@dataclass(frozen=True)
class Reranker:
    """Pools a row's candidates, and orders them by their evidence.

    Attributes:
        sources: What proposes and describes candidates, besides the first stage.
        networks: They score a candidate from the columns of the first stage and of each source in turn.
        candidates: How many of the first stage's best labels enter the pool.
    """

    sources: tuple[Source, ...]
    networks: Ensemble
    candidates: int

    def rank(self, first: FirstStageOutput, rows: RowContent) -> tuple[np.ndarray, np.ndarray]:
        """The scores and ids of each row's pool, as `order_pool` gives them."""
        pool = gather_pool(first, rows, self.sources)
        return order_pool(pool, self.networks.scores(pool.evidence))

    def stored_split(self) -> Split | None:
        """The training rows that it holds, without their texts; None if it has no `neighbours`."""
        return next((source.stored_split() for source in self.sources if isinstance(source, Neighbours)), None)

    def extended(self, dataset: Dataset) -> Self:
        """The same networks, with sources that know the rows that they hold and also those of `dataset.train`.

        The labels and features of `dataset` must begin with those that the sources were built for.
        """
        new, old, both = dataset.train, self.stored_split(), dataset
        if old is not None:
            assert old.features.bags is not None and old.ids is not None and new.features.bags is not None
            bags, labels = join_rows([old.features.bags, new.features.bags]), join_rows([old.labels, new.labels])
            ids = [*old.ids, *(range(len(new)) if new.ids is None else new.ids)]
            both = replace(dataset, train=Split(Features(bags), labels, ids=ids))
        return replace(self, sources=tuple(source.extended(dataset, both) for source in self.sources))

    def save(self, folder: Path) -> dict[str, Any]:
        """Write a new `folder`, and return JSON options for `load`."""
        for name in (NETWORKS_FOLDER, *(source.kind for source in self.sources)):
            (folder / name).mkdir(parents=True)
        save_arrays(self.networks, folder / NETWORKS_FOLDER)
        sources = [{"kind": source.kind, **source.save(folder / source.kind)} for source in self.sources]
        return {"candidates": self.candidates, "sources": sources}

    @classmethod
    def load(cls, folder: Path, options: dict[str, Any]) -> Self:
        sources = tuple(source_class(spec["kind"]).load(folder / spec["kind"], spec) for spec in options["sources"])
        networks = load_arrays(Ensemble, folder / NETWORKS_FOLDER)
        columns = len(FIRST_STAGE_COLUMNS) + sum(len(source.columns) for source in sources)
        if networks.hidden_weights.shape[1:2] != (columns,) or int(options["candidates"]) < 1:
            raise ValueError("the second stage's networks do not fit its sources")
        return cls(sources, networks, int(options["candidates"]))
