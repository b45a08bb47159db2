"""Keeps the outputs of frozen networks on disk, so that each input is embedded once."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock, Timeout
from tqdm import tqdm

from topk_train.atomic import atomic_file
from topk_train.data.root import data_root

log = logging.getLogger(__name__)

VERSION = 1
KEY_BYTES = 16
SHARD_ROWS = 4096  # The most work that an interruption can lose.


def content_key(content: bytes) -> bytes:
    """The hash under which an input's vector is stored."""
    return hashlib.blake2b(content, digest_size=KEY_BYTES).digest()


def network_key(network: torch.nn.Module, *settings: object) -> str:
    """A name that changes with the weights, and with any of the settings that shape the output."""
    digest = hashlib.sha256(repr(settings).encode())
    for _, tensor in sorted(network.state_dict().items()):
        digest.update(tensor.cpu().contiguous().numpy().tobytes())
    return digest.hexdigest()[:24]


class EmbeddingCache:
    """One network's vectors, found by the content of each input, whatever file or split it comes from."""

    def __init__(self, network: str, width: int) -> None:
        self.folder = data_root() / "embeddings" / f"v{VERSION}-{network}"
        self.width = width
        self.record = np.dtype([("key", f"V{KEY_BYTES}"), ("vector", "<f4", (width,))])

    def fetch(self, keys: Sequence[bytes], embed: Callable[[list[int]], np.ndarray]) -> np.ndarray:
        """A vector for each key. `embed(rows)` computes those not yet stored, in the order of `keys`."""
        vectors = np.empty((len(keys), self.width), np.float32)
        first_row: dict[bytes, int] = {}
        sources = np.fromiter((first_row.setdefault(key, row) for row, key in enumerate(keys)), np.int64, len(keys))
        missing, seen = first_row, set[Path]()
        self._read(missing, vectors, seen)
        if missing:  # A complete cache needs no lock, so it may be read-only.
            with self._lock():
                self._read(missing, vectors, seen)
                self._compute(missing, vectors, embed)
        repeats = np.flatnonzero(sources != np.arange(len(keys)))
        vectors[repeats] = vectors[sources[repeats]]
        return vectors

    def _lock(self) -> FileLock:
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.folder / ".lock")
        try:
            with lock.acquire(timeout=0):
                pass
        except Timeout:
            log.info("Waiting for another process that is filling %s", self.folder)
        return lock

    def _read(self, missing: dict[bytes, int], vectors: np.ndarray, seen: set[Path]) -> None:
        """Move the keys that unseen shards hold out of `missing`, and their vectors into `vectors`."""
        for path in sorted(set(self.folder.glob("*.npy")) - seen):
            seen.add(path)
            try:
                shard = np.load(path, mmap_mode="r", allow_pickle=False)
                if shard.dtype != self.record:
                    raise ValueError("unexpected layout")
            except (ValueError, EOFError) as error:
                log.warning("Ignoring the damaged cache file %s (%s); its rows will be embedded again", path, error)
                continue
            rows = np.array([missing.pop(key, -1) for key in shard["key"].tolist()], np.int64)
            vectors[rows[rows >= 0]] = shard["vector"][rows >= 0]

    def _compute(
        self, missing: dict[bytes, int], vectors: np.ndarray, embed: Callable[[list[int]], np.ndarray]
    ) -> None:
        if not missing:
            return
        keys, rows = list(missing), list(missing.values())
        log.info("Embedding %s inputs once; they are kept in %s", f"{len(rows):,}", self.folder)
        with tqdm(total=len(rows), desc="Embedding", unit="row", disable=None) as progress:
            for start in range(0, len(rows), SHARD_ROWS):
                part = slice(start, start + SHARD_ROWS)
                shard = np.empty(len(rows[part]), self.record)
                shard["key"] = keys[part]
                shard["vector"] = vectors[rows[part]] = embed(rows[part])
                name = content_key(b"".join(keys[part])).hex()
                with atomic_file(self.folder / f"{name}.npy") as draft, draft.open("wb") as file:
                    np.save(file, shard)
                progress.update(len(shard))
