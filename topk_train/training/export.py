"""Turns trained weights into a model that can answer: builds and measures the index, and calibrates."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from topk_train.data.dataset import Dataset
from topk_train.inference.calibration import fit_calibration
from topk_train.inference.row_encoders import RowEncoder, row_encoder_for
from topk_train.inference.saved_model import ON_DEMAND, SavedModel
from topk_train.inference.tables import VectorTable
from topk_train.metrics import find_hits
from topk_train.training.callbacks.retrieval import RetrievalCallback
from topk_train.training.module import TopKModule
from topk_train.training.result import RunResult


def export_model(
    module: TopKModule,
    label_vectors: Tensor | VectorTable,
    dataset: Dataset,
    result: RunResult,
    retrieval: RetrievalCallback,
    loss: dict[str, Any],
    row_encoder: RowEncoder | None = None,
) -> tuple[SavedModel, RunResult]:
    """Make the model, on one rank.

    Args:
        module: Holds the best weights. Its encoder becomes the model's.
        label_vectors: All labels' vectors, shape (labels, dim), on the CPU.
        dataset: The data in the form that the encoder reads.
        result: The figures so far.
        retrieval: Says which index to build.
        loss: The loss's name and options.
        row_encoder: The module's encoder, if its tables have been narrowed.

    Returns:
        The model, and `result` with the figures of its index added.
    """
    retrieval.samples = result.samples
    vectors = label_vectors.numpy() if isinstance(label_vectors, Tensor) else label_vectors
    index, metrics = retrieval.build(vectors, module, dataset), dict(result.metrics)
    metrics |= retrieval.measure_tail(index, module, dataset)
    for stage in result.samples:
        metrics |= retrieval.measure(index, dataset, stage)
    validated = result.samples["val"]
    hits = find_hits(validated.ids, dataset.val.labels.take(validated.rows))
    model = SavedModel(
        encoder=ON_DEMAND,
        row_encoder=row_encoder or row_encoder_for(module.encoder.float().eval(), module.device),
        featurizer=dataset.featurizer,
        label_vectors=ON_DEMAND,
        label_names=dataset.label_names,
        label_counts=dataset.label_counts,
        train_rows=len(dataset.train),
        k=module.k,
        loss=loss,
        index=index,
        calibration=fit_calibration(validated.scores, hits),
        device=module.device,
        label_texts=dataset.label_texts,
    )
    return model, replace(result, metrics=metrics, index=index.description)
