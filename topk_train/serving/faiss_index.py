"""The only module that touches FAISS: 4-bit product codes in inverted lists, which propose candidates.

The codes rank labels roughly, and hold no copy of the vectors. `LabelIndex` scores the candidates exactly.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import faiss
import numpy as np
from safetensors.numpy import load_file, save_file

CODES_FILE, PROJECTION_FILE = "index.faiss", "index.safetensors"
ADD_CHUNK_FLOATS = 2**23
MAX_LISTS = 2048
DIMS_PER_CODE = 2
TRAINING_LABELS_PER_LIST = 40


def _projections(sample: np.ndarray, queries: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Matrices for labels and for queries that keep inner products, and make quantisation errors matter least.

    An error e in a label's vector moves its score by e·h, so distances are taken in the metric of the queries' second
    moment. A random rotation then gives every code an equal share of the variance.
    """
    dim = sample.shape[1]
    moment = queries.T.astype(np.float64) @ queries / len(queries)
    shrinkage = dim / (dim + len(queries))  # Few queries say little about the directions of later ones.
    moment = (1 - shrinkage) * moment / (np.trace(moment) / dim or 1) + shrinkage * np.eye(dim)
    variances, axes = np.linalg.eigh(moment)
    width = -(-dim // (2 * DIMS_PER_CODE)) * 2 * DIMS_PER_CODE
    rotation = np.linalg.qr(rng.standard_normal((width, width)))[0][:dim]
    for_labels, for_queries = axes * np.sqrt(variances) @ rotation, axes / np.sqrt(variances) @ rotation
    return for_labels.astype(np.float32), np.ascontiguousarray(for_queries.T, np.float32)


@dataclass
class CodeIndex:
    codes: Any  # faiss.IndexIVFPQFastScan
    projection: np.ndarray  # (width, dim): takes a query into the space of the codes

    @classmethod
    def build(cls, vectors: np.ndarray, queries: np.ndarray) -> Self:
        rng = np.random.default_rng(0)
        lists = min(MAX_LISTS, max(1, round(len(vectors) ** 0.5 / 2)))
        picks = rng.choice(len(vectors), min(len(vectors), max(4096, lists * TRAINING_LABELS_PER_LIST)), replace=False)
        sample = vectors[np.sort(picks)]
        centre = sample.mean(axis=0)  # Subtracting it shifts all of a query's scores alike.
        for_labels, for_queries = _projections(sample - centre, queries, rng)

        width = for_labels.shape[1]
        centroids = faiss.IndexFlat(width, faiss.METRIC_L2)
        codes = faiss.IndexIVFPQFastScan(centroids, width, lists, width // DIMS_PER_CODE, 4, faiss.METRIC_INNER_PRODUCT)
        codes.by_residual = True
        codes.cp.spherical = False
        codes.cp.niter = codes.pq.cp.niter = 6
        codes.cp.min_points_per_centroid = codes.pq.cp.min_points_per_centroid = 1
        codes.pq.cp.max_points_per_centroid = 64
        codes.train((sample - centre) @ for_labels)
        step = max(1, ADD_CHUNK_FLOATS // width)
        for start in range(0, len(vectors), step):
            codes.add((vectors[start : start + step] - centre) @ for_labels)
        # A label joins its nearest list, but a query probes the lists with the best scores.
        centroids.metric_type = faiss.METRIC_INNER_PRODUCT
        return cls(codes, for_queries)

    @property
    def lists(self) -> int:
        return int(self.codes.nlist)

    @property
    def code_bytes(self) -> int:
        return int(self.codes.code_size)

    def set_probes(self, probes: int) -> None:
        self.codes.nprobe = probes

    def propose(self, query: np.ndarray, count: int) -> np.ndarray:
        """At most `count` distinct label ids for one query, the most promising first."""
        ids = self.codes.search(np.vecdot(self.projection, query)[None], count)[1][0]
        return ids if ids[-1] >= 0 else ids[ids >= 0]

    def save(self, folder: Path) -> None:
        faiss.write_index(self.codes, str(folder / CODES_FILE))
        save_file({"projection": self.projection}, folder / PROJECTION_FILE)

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(faiss.read_index(str(folder / CODES_FILE)), load_file(folder / PROJECTION_FILE)["projection"])
