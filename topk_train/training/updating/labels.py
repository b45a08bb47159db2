"""Takes retired labels out of a model and of the data that continues it, and keeps new labels in proportion."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, cast

import numpy as np
import torch

from topk_train.data.dataset import Dataset, Split
from topk_train.data.rows import keep_entries, merge_repeats
from topk_train.data.texts import Texts
from topk_train.errors import UserError
from topk_train.inference.saved_model import SavedModel
from topk_train.models.reranking.source import Source
from topk_train.models.reranking.sources.names import Names
from topk_train.models.reranking.sources.neighbours import Neighbours
from topk_train.ragged import Ragged

PEERS = 16


def _new_ids(is_kept: np.ndarray) -> np.ndarray:
    """Each label's id among the kept ones, or -1."""
    return np.where(is_kept, is_kept.cumsum() - 1, -1).astype(np.int32)


def without_retired(labels: Ragged, is_kept: np.ndarray) -> Ragged:
    return keep_entries(replace(labels, ids=_new_ids(is_kept)[labels.ids]), is_kept[labels.ids])


def _with_retired_as_unknown(split: Split, is_kept: np.ndarray) -> Split:
    """A retired label counts as a miss in validation and test rows, as any label does that the model lacks."""
    ids, new_ids = split.labels.ids.copy(), np.argsort(np.argsort(~is_kept, kind="stable"))
    is_listed = ids < len(is_kept)
    ids[is_listed] = new_ids[ids[is_listed]]
    return replace(split, labels=merge_repeats(replace(split.labels, ids=ids)))


def kept_labels(names: Sequence[str], retired: Collection[str], k: int) -> np.ndarray:
    """A mask over the labels with these names, true for those that stay."""
    is_kept = np.fromiter((name not in retired for name in names), bool, len(names))
    if not is_kept.all() and is_kept.sum() <= k:
        raise UserError(f"retire_labels leaves {is_kept.sum()} labels, and k={k} needs more; lower k, or retire fewer")
    return is_kept


def dataset_with_only(dataset: Dataset, names: Sequence[str], is_kept: np.ndarray) -> Dataset:
    """`dataset`, whose labels have `names`, with only those where `is_kept`."""
    featurizer: Any = dataset.featurizer
    if "labels_are_numbered" in (read_options := getattr(featurizer, "read_options", {})):
        # A number in a file is no longer the label's id.
        read_options = {key: value for key, value in read_options.items() if key != "labels_are_numbered"}
        featurizer = replace(featurizer, read_options=read_options)
    return replace(
        dataset,
        train=replace(dataset.train, labels=without_retired(dataset.train.labels, is_kept)),
        val=_with_retired_as_unknown(dataset.val, is_kept),
        test=dataset.test and _with_retired_as_unknown(dataset.test, is_kept),
        num_labels=int(is_kept.sum()),
        featurizer=featurizer,
        label_names=list(compress(names, is_kept)),
        label_texts=dataset.label_texts and Texts.of(compress(dataset.label_texts, is_kept)),
        label_features=dataset.label_features and dataset.label_features.take(np.flatnonzero(is_kept)),
    )


def _renumbered(source: Source, is_kept: np.ndarray) -> Source:
    """`source` with new ids in the parts that `Reranker.extended` carries over. It builds the rest anew."""
    if isinstance(source, Neighbours):
        return replace(source, row_labels=without_retired(source.row_labels, is_kept))
    if isinstance(source, Names):
        return replace(source, name_labels=_new_ids(is_kept)[source.name_labels])
    return source


def model_with_only(model: SavedModel, is_kept: np.ndarray) -> SavedModel:
    """A copy of `model` with only the labels where `is_kept`. It is for a run to start from, and cannot answer."""
    stage, new_ids = model.second_stage, _new_ids(is_kept)
    if stage is not None:
        sources = tuple(_renumbered(source, is_kept) for source in stage.reranker.sources)
        stage = replace(stage, reranker=replace(stage.reranker, sources=sources))
    return model.changed(
        label_vectors=torch.from_numpy(cast(np.ndarray, model.index.vectors[np.flatnonzero(is_kept)])),
        label_counts=model.label_counts[is_kept],
        label_names=None,
        label_texts=None,
        second_stage=stage,
        subsets={name: new_ids[ids[is_kept[ids]]].astype(ids.dtype) for name, ids in model.subsets.items()},
    )


@torch.no_grad()
def align_new_labels(weight: torch.Tensor, ids: range, counts: np.ndarray, start: SavedModel) -> None:
    """Give each new label at most the length, and the bias, of the old labels that have about as many rows.

    In an update without old rows, a new label looks far commoner than it is, and would crowd the others out.

    Args:
        weight: The vectors of the labels `ids`, which are changed in place.
        counts: Every label's rows in all runs.
        start: The model that has the old labels.
    """
    new = np.arange(max(ids.start, len(start.label_counts)), ids.stop)
    by_count = np.argsort(start.label_counts, kind="stable")
    tail = 2 if start.row_encoder.marks_blind_rows else 0  # The bias, and the label's share of the rows.
    columns = slice(weight.shape[1] - tail)
    for count in np.unique(counts[new]).tolist():
        first = np.searchsorted(start.label_counts[by_count], count) - PEERS // 2
        peers = start.index.vectors[by_count[max(0, min(first, len(by_count) - PEERS)) :][:PEERS]]
        rows = torch.from_numpy(new[counts[new] == count] - ids.start).to(weight.device)
        length = float(np.median(np.linalg.norm(peers[:, columns], axis=1)))
        weight[rows, columns] = weight[rows, columns].renorm(2, 0, length)
        if tail:
            weight[rows, -2] = float(np.median(peers[:, -2]))
