"""The only module that touches FAISS: 4-bit product codes in inverted lists, which propose candidates.

The codes rank labels roughly, and hold no copy of the vectors. `LabelIndex` scores the candidates exactly.

Trained label vectors differ in length, and product codes clip the long ones, which win most often. So the codes hold
directions. Let τ·‖h‖ be the score that a query h needs for its top k. A label w reaches it just when

    (w/‖w‖)·h − (τ/‖w‖)·‖h‖ ≥ 0,

which is again an inner product, with one more coordinate: the label's handicap τ/‖w‖. The lists then group labels by
length as well as by direction, and a query seldom probes the short ones.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from topk_train.inference.mapped_arrays import map_arrays, write_arrays
from topk_train.inference.tables import VectorTable, row_blocks
from topk_train.models.faiss_import import import_faiss

faiss: Any = import_faiss()

CODES_FILE, PROJECTION_FILE = "index.faiss", "index.safetensors"
FLAT_CODES_FILE = "unseen_labels.safetensors"
MOST_UNCODED_LABELS, FLAT_TRAINING_LABELS = 64, 1024
ADD_CHUNK_FLOATS = 2**22
MAX_LISTS = 2048
TRAINING_LABELS_PER_LIST = 40
UNIFORM_SHARE = 0.05  # Of the training sample. The rest is drawn by squared length, since labels never seen are tiny.
HARD_QUERY_PERCENTILE = 10  # τ suits the queries whose top k is low, because they lose labels first.
CODE_BITS, SCAN_BLOCK = 4, 64


def _dims_per_code(labels: int, dim: int) -> int:
    """How many coordinates share one 4-bit code.

    Coarser codes scan faster and need more candidates, which pays only when there is much to scan.
    """
    if labels < 50_000 or dim < 192:
        return 2
    return 3 if dim < 480 else 4


def _training_sample(vectors: VectorTable, size: int, rng: np.random.Generator) -> np.ndarray:
    """The label vectors that FAISS learns its lists and codes from. Long ones are drawn more often."""
    shares = np.empty(len(vectors))
    for block in row_blocks(*vectors.shape):
        rows = vectors[block]
        shares[block] = np.vecdot(rows, rows)
    shares += UNIFORM_SHARE * shares.mean() or 1
    return vectors[np.sort(rng.choice(len(vectors), size, p=shares / shares.sum()))]


def _projections(
    queries: np.ndarray, width: int, spare: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """(dim, width) matrices for labels and for queries that keep inner products; the last `spare` columns are 0.

    An error e in a label's vector moves its score by e·h, so distances are taken in the metric of the queries' second
    moment. A random rotation then gives every code an equal share of the variance.
    """
    dim = queries.shape[1]
    moment = queries.T.astype(np.float64) @ queries
    shrinkage = 2 * dim / (2 * dim + len(queries))  # Few queries say little about the directions of later ones.
    moment = (1 - shrinkage) * moment / (np.trace(moment) / dim or 1) + shrinkage * np.eye(dim)
    variances, axes = np.linalg.eigh(moment)
    rotation = np.pad(np.linalg.qr(rng.standard_normal((width - spare, dim)))[0].T, ((0, 0), (0, spare)))
    for_labels, for_queries = axes * np.sqrt(variances) @ rotation, axes / np.sqrt(variances) @ rotation
    return for_labels.astype(np.float32), for_queries.astype(np.float32)


def _directions(projected: np.ndarray, tau: float) -> np.ndarray:
    """Turn projected label vectors, in place, into unit vectors that end in their handicap −τ/‖w‖.

    The handicap is scaled so that it counts as much in k-means as it does in a score.
    """
    # A label shorter than τ cannot reach the top k anyway, so its true length does not matter.
    lengths = np.sqrt(np.vecdot(projected, projected)).clip(min=tau)
    projected[:, -1] = -tau * math.sqrt(projected.shape[1])
    projected /= lengths[:, None]
    return projected


@dataclass
class CodeIndex:
    """Compressed label vectors, which propose candidates for a query.

    Attributes:
        codes: A `faiss.IndexIVFPQFastScan`.
        projection: Takes a query into the space of the codes, shape (width, dim).
    """

    codes: Any
    projection: np.ndarray

    @classmethod
    def build(cls, vectors: VectorTable, examples: np.ndarray, queries: np.ndarray, last_scores: np.ndarray) -> Self:
        """Train the codes, and add every label.

        Args:
            vectors: The label vectors, shape (labels, dim).
            examples: Outputs of the encoder, which show the directions that queries take, shape (examples, dim).
            queries: Outputs of the encoder from which τ is estimated, shape (rows, dim).
            last_scores: The exact k-th best score of each of `queries`, shape (rows,).
        """
        rng, dim = np.random.default_rng(0), vectors.shape[1]
        code_dims = _dims_per_code(len(vectors), dim)
        code_count = 2 * math.ceil((dim / code_dims + 1) / 2)  # Two to a byte; the last holds the handicap.
        width, lists = code_count * code_dims, min(MAX_LISTS, round(len(vectors) ** 0.5 / 2))
        for_labels, for_queries = _projections(examples, width, code_dims, rng)
        sample = _training_sample(vectors, max(2048, lists * TRAINING_LABELS_PER_LIST), rng)
        centre = sample.mean(axis=0)  # Subtracting it shifts all of a query's scores alike.
        sample = (sample - centre) @ for_labels

        query_lengths = np.linalg.norm(queries @ for_queries, axis=1)
        is_nonzero = query_lengths > 0
        query_taus = (last_scores - queries @ centre)[is_nonzero] / query_lengths[is_nonzero]
        least_tau = 0.01 * float(np.linalg.norm(sample, axis=1).mean()) or 1.0
        tau = max(least_tau, float(np.percentile(query_taus, HARD_QUERY_PERCENTILE)) if len(query_taus) else 0)

        centroids = faiss.IndexFlat(width, faiss.METRIC_L2)
        codes = faiss.IndexIVFPQFastScan(
            centroids, width, lists, code_count, CODE_BITS, faiss.METRIC_INNER_PRODUCT, SCAN_BLOCK
        )
        codes.by_residual = True
        codes.cp.spherical = False
        codes.cp.niter = codes.pq.cp.niter = 8
        codes.cp.min_points_per_centroid = codes.pq.cp.min_points_per_centroid = 1
        codes.pq.cp.max_points_per_centroid = 64
        codes.train(_directions(sample, tau))
        for block in row_blocks(len(vectors), width, ADD_CHUNK_FLOATS):
            codes.add(_directions((vectors[block] - centre) @ for_labels, tau))
        # A label joins its nearest list, but a query probes the lists with the best scores.
        centroids.metric_type = faiss.METRIC_INNER_PRODUCT
        return cls(codes, np.ascontiguousarray(for_queries.T))

    @property
    def lists(self) -> int:
        """The number of inverted lists."""
        return int(self.codes.nlist)

    @property
    def code_bytes(self) -> int:
        """The size of one label's code."""
        return int(self.codes.code_size)

    def set_probes(self, probes: int) -> None:
        """Set how many lists a query scans."""
        self.codes.nprobe = probes

    def _project(self, query: np.ndarray) -> np.ndarray:
        projected = np.vecdot(self.projection, query)  # Not a matrix product, which would wake a pool of threads.
        projected[-1] = math.sqrt(projected.dot(projected) / len(projected))
        return projected[None]

    def propose(self, query: np.ndarray, count: int, probes: int | None = None) -> np.ndarray:
        """At most `count` distinct label ids for one query, the most promising first. `probes` is for this call."""
        wider = None if probes is None else faiss.SearchParametersIVF(nprobe=min(probes, self.lists))
        ids = self.codes.search(self._project(query), count, params=wider)[1][0]
        return ids if ids[-1] >= 0 else ids[ids >= 0]

    def propose_for_all(self, queries: np.ndarray, count: int) -> np.ndarray:
        """`propose` for many queries on all cores, shape (rows, count), padded with -1. Near ties may differ."""
        return self.codes.search(np.concatenate([self._project(query) for query in queries]), count)[1]

    def probing(self, queries: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How far the lists must be probed to find given labels, and what that costs.

        Args:
            queries: Shape (rows, dim).
            ids: The labels to find for each query, shape (rows, k).

        Returns:
            The number of probes that reaches each of `ids`, shape (rows, k); and the mean number of labels that 1, 2,
            … probes scan, shape (lists,).
        """
        stored, list_of_label = self.codes.invlists, np.empty(self.codes.ntotal, np.int16)
        sizes = np.array([stored.list_size(number) for number in range(self.lists)])
        for number in np.flatnonzero(sizes).tolist():
            list_of_label[faiss.rev_swig_ptr(stored.get_ids(number), int(sizes[number]))] = number
        projected = np.concatenate([self._project(query) for query in queries])
        probe_order = self.codes.quantizer.search(projected, self.lists)[1]
        place_of_list = probe_order.argsort(axis=1)
        probes_needed = 1 + np.take_along_axis(place_of_list, list_of_label[ids], axis=1)
        return probes_needed, sizes[probe_order].mean(axis=0).cumsum()

    def save(self, folder: Path) -> None:
        """Write the codes and the projection into `folder`."""
        faiss.write_index(self.codes, str(folder / CODES_FILE))
        # FAISS reports no error if the disk fills up under its last block. Writing the next file then does.
        write_arrays(folder / PROJECTION_FILE, {"projection": self.projection})

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Read what `save` wrote."""
        return cls(faiss.read_index(str(folder / CODES_FILE)), map_arrays(folder / PROJECTION_FILE)["projection"])


@dataclass
class FlatCodes:
    """The codes of some labels, all of which every query scans.

    A label that has only a name points along that name and nowhere near other labels. No inverted list has a centre
    like it, so probing would pass it over.

    Attributes:
        codes: A `faiss.IndexPQFastScan`, or None if the labels are so few that all are proposed.
        ids: The labels, shape (labels,).
    """

    codes: Any
    ids: np.ndarray

    @classmethod
    def build(cls, vectors: VectorTable, ids: np.ndarray) -> Self:
        """Encode the rows `ids` of `vectors`, which has shape (labels, dim)."""
        if len(ids) <= MOST_UNCODED_LABELS:
            return cls(None, ids)
        width = vectors.shape[1] + vectors.shape[1] % 2
        codes = faiss.IndexPQFastScan(width, width // 2, CODE_BITS, faiss.METRIC_INNER_PRODUCT)
        codes.pq.cp.niter, codes.pq.cp.min_points_per_centroid = 8, 1
        codes.train(_padded(vectors[ids[:: math.ceil(len(ids) / FLAT_TRAINING_LABELS)]], width))
        for part in np.array_split(ids, math.ceil(len(ids) * width / ADD_CHUNK_FLOATS)):
            codes.add(_padded(vectors[part], width))
        return cls(codes, ids)

    def propose(self, query: np.ndarray, count: int) -> np.ndarray:
        """The ids of the `count` most promising labels for one query, or of all."""
        if self.codes is None or count >= len(self.ids):
            return self.ids
        places = self.codes.search(_padded(query[None], self.codes.d), count)[1][0]
        return self.ids[places[places >= 0]]

    def save(self, folder: Path) -> None:
        """Write the ids and any codes into `folder`."""
        arrays = {"ids": self.ids}
        if self.codes is not None:
            arrays["codes"] = faiss.serialize_index(self.codes)
        write_arrays(folder / FLAT_CODES_FILE, arrays)

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Read what `save` wrote."""
        arrays = map_arrays(folder / FLAT_CODES_FILE)
        return cls(faiss.deserialize_index(arrays["codes"]) if "codes" in arrays else None, arrays["ids"])


def _padded(vectors: np.ndarray, width: int) -> np.ndarray:
    return vectors if vectors.shape[1] == width else np.pad(vectors, ((0, 0), (0, width - vectors.shape[1])))
