"""Evidence from a pretrained sentence encoder: how near a text's meaning is to that of a label's name."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from topk_train.data.array_files import load_array
from topk_train.data.dataset import Dataset
from topk_train.data.featurizers.base import load_featurizer, save_featurizer
from topk_train.errors import UserError
from topk_train.models.faiss_import import import_faiss
from topk_train.models.reranking.source import Findings, RowContent, Source

PROPOSED_LABELS = 20
MAX_TOKENS = 64
TEXTS_PER_PASS = 1024
GRAPH_DEGREE, SEARCH_WIDTH = 16, 96  # Of FAISS's HNSW graph.
GRAPH_FILE, ENCODER_FOLDER = "graph.npy", "encoder"


def load_sentence_encoder(name: str, dataset: Dataset) -> Any:
    """A featuriser that gives unit vectors, from the model with this name on the hub or in this folder."""
    if dataset.train.texts is None or not (dataset.label_texts or dataset.label_names):
        raise UserError("rerank_encoder compares texts with the names of labels, and the data lacks one; leave it null")
    from topk_train.data.featurizers.hf_embedding import TextEmbeddingFeaturizer
    from topk_train.data.featurizers.hf_network import load_pretrained
    from topk_train.data.featurizers.hf_tokens import TokenFeaturizer

    try:
        network, tokenizer, pooling = load_pretrained(name, MAX_TOKENS, "auto")
    except UserError as error:
        raise UserError(f"rerank_encoder: {str(error).replace('model.name', 'it')}") from error
    return TextEmbeddingFeaturizer(TokenFeaturizer(tokenizer), network, pooling, None)


@dataclass(frozen=True)
class Sentences(Source):
    """The encoder, and a graph of the vectors of the labels' texts or own strings. No training row is embedded."""

    kind: ClassVar[str] = "sentences"
    columns: ClassVar[tuple[str, ...]] = ("cosine", "gap_to_nearest", "gap_to_last_proposed")

    encoder: Any
    graph: Any  # faiss.IndexHNSWSQ, which also holds the vectors, in 16 bits

    @classmethod
    def build(cls, dataset: Dataset, encoder: Any = None) -> Self | None:
        names = dataset.label_texts or dataset.label_names
        if encoder is None or names is None or dataset.train.texts is None:
            return None
        faiss = import_faiss()
        graph = faiss.IndexHNSWSQ(
            encoder.width, faiss.ScalarQuantizer.QT_fp16, GRAPH_DEGREE, faiss.METRIC_INNER_PRODUCT
        )
        graph.hnsw.efSearch = SEARCH_WIDTH
        for start in range(0, len(names), TEXTS_PER_PASS):
            graph.add(encoder.transform(names[start : start + TEXTS_PER_PASS]).dense)
        return cls(encoder, graph)

    def for_fold(self, fold: Dataset) -> Self:
        return self

    def extended(self, new_rows: Dataset, all_rows: Dataset) -> Self:
        return self if new_rows.num_labels == self.graph.ntotal else self.build(new_rows, self.encoder) or self

    def look_up(self, rows: RowContent) -> Findings:
        vectors = self.encoder.transform(rows.texts).dense
        nearest, proposed = self.graph.search(vectors, min(PROPOSED_LABELS, self.graph.ntotal))
        nearest = nearest.clip(-1, 1)  # FAISS pads with the lowest float.

        def evidence(labels: np.ndarray) -> np.ndarray:
            names = self.graph.reconstruct_batch(labels.clip(0).ravel()).reshape(*labels.shape, -1)
            cosines = np.vecdot(names, vectors[:, None])
            return np.stack([cosines, cosines - nearest[:, :1], cosines - nearest[:, -1:]], axis=2)

        return Findings(proposed, evidence)

    def save(self, folder: Path) -> dict[str, Any]:
        faiss = import_faiss()
        np.save(folder / GRAPH_FILE, faiss.serialize_index(self.graph))
        return {"encoder": save_featurizer(self.encoder, folder / ENCODER_FOLDER)}

    @classmethod
    def load(cls, folder: Path, options: dict[str, Any]) -> Self:
        faiss = import_faiss()
        graph = faiss.deserialize_index(load_array(folder / GRAPH_FILE, np.uint8))
        return cls(load_featurizer(folder / ENCODER_FOLDER, options["encoder"]), graph)


SOURCE = Sentences
