"""Keeps the outputs of frozen networks on disk, so that each input is embedded once."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock, Timeout
from tqdm import tqdm

from topk_train.atomic import atomic_file
from topk_train.data.array_files import load_array
from topk_train.data.root import data_root
from topk_train.data.spool import save_array, spooled
from topk_train.errors import UserError

log = logging.getLogger(__name__)

VERSION = 1
KEY_BYTES = 16
SHARD_ROWS = 4096  # The most work that an interruption can lose.
LEAST_SHARD_ROWS, LEAST_SHARDS = 256, 32  # A small set has smaller shards, so that every rank gets some.
PRIVATE_BYTES = 1 << 26  # More vectors than this go into one mapped file, which the ranks of a machine share.


def content_key(content: bytes) -> bytes:
    """The hash under which an input's vector is stored."""
    return hashlib.blake2b(content, digest_size=KEY_BYTES).digest()


def network_key(network: torch.nn.Module, *settings: object) -> str:
    """A name that changes with the weights, and with any of the settings that shape the output."""
    digest = hashlib.sha256(repr(settings).encode())
    for _, tensor in sorted(network.state_dict().items()):
        digest.update(tensor.cpu().contiguous().numpy().tobytes())
    return digest.hexdigest()[:24]


class _Places:
    """Where the vectors of some keys are stored, as far as the shards that have been read say."""

    def __init__(self, keys: np.ndarray, folder: Path, record: np.dtype) -> None:
        self.folder, self.record = folder, record
        self._keys, self.first_rows, self._key_of_row = np.unique(keys, return_index=True, return_inverse=True)
        self._shard_of_key, self._place_of_key = np.full((2, len(self._keys)), -1, np.int32)
        self._paths: list[Path] = []
        self._seen: set[str] = set()

    def read_new_shards(self) -> None:
        for name in sorted({path.name for path in self.folder.glob("*.npy")} - self._seen):
            self._seen.add(name)
            self.read(self.folder / name)

    def read(self, path: Path) -> None:
        try:
            shard = np.load(path, mmap_mode="r", allow_pickle=False)
            if shard.dtype != self.record:
                raise ValueError("unexpected layout")
        except (ValueError, EOFError) as error:
            log.warning("Ignoring the damaged cache file %s (%s); its rows will be embedded again", path, error)
            return
        keys = np.array(shard["key"]).view(self._keys.dtype)
        nearest = self._keys.searchsorted(keys).clip(max=len(self._keys) - 1)
        places = np.flatnonzero((self._keys[nearest] == keys) & (self._shard_of_key[nearest] < 0))
        self._shard_of_key[nearest[places]], self._place_of_key[nearest[places]] = len(self._paths), places
        self._paths.append(path)

    def missing(self, rows: np.ndarray) -> np.ndarray:
        return rows[self._shard_of_key[self._key_of_row[rows]] < 0]

    def vectors(self) -> Iterator[np.ndarray]:
        """All rows' vectors, a block at a time."""
        for start in range(0, len(self._key_of_row), SHARD_ROWS):
            keys = self._key_of_row[start : start + SHARD_ROWS]
            shards, block = self._shard_of_key[keys], np.empty((len(keys), *self.record["vector"].shape), np.float32)
            for shard in np.unique(shards):
                stored = np.load(self._paths[shard], mmap_mode="r", allow_pickle=False)["vector"]
                block[shards == shard] = stored[self._place_of_key[keys[shards == shard]]]
            yield block


class EmbeddingCache:
    """One network's vectors, found by the content of each input, whatever file or split it comes from.

    Processes that see the same folder share the work: each takes the next shard that no other has locked. That needs
    no collective, so no rank can time out while it waits.
    """

    def __init__(self, network: str, width: int) -> None:
        self.folder = data_root() / "embeddings" / f"v{VERSION}-{network}"
        self.width = width
        self.record = np.dtype([("key", f"V{KEY_BYTES}"), ("vector", "<f4", (width,))])

    def fetch(self, keys: Iterable[bytes], embed: Callable[[list[int]], np.ndarray]) -> np.ndarray:
        """A vector for each key. `embed(rows)` computes those not yet stored. A large result is memory-mapped."""
        all_keys = np.fromiter(keys, f"S{KEY_BYTES}")
        if not len(all_keys):
            return np.empty((0, self.width), np.float32)
        if len(all_keys) * self.width * 4 <= PRIVATE_BYTES:
            return np.concatenate(list(self._filled(all_keys, embed).vectors()))
        path = self.folder / "joined" / f"{content_key(all_keys.tobytes()).hex()}.npy"
        with suppress(UserError):
            return load_array(path)
        places = self._filled(all_keys, embed)
        try:
            with FileLock(self.folder / ".joining.lock"):
                with suppress(UserError):  # Another rank may have written it by now.
                    return load_array(path)
                with atomic_file(path) as draft:
                    save_array(spooled(places.vectors(), may_spill=True), draft)
        except OSError:  # A complete cache may be read-only.
            return spooled(places.vectors(), may_spill=True)
        return load_array(path)

    def _filled(self, keys: np.ndarray, embed: Callable[[list[int]], np.ndarray]) -> _Places:
        places = _Places(keys, self.folder, self.record)
        places.read_new_shards()
        rows = np.sort(places.first_rows)
        if not (num_missing := len(places.missing(rows))):
            return places
        log.info("Embedding %s inputs once; they are kept in %s", f"{num_missing:,}", self.folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        size = min(SHARD_ROWS, max(LEAST_SHARD_ROWS, len(rows) // LEAST_SHARDS))
        shards = [rows[start : start + size] for start in range(0, len(rows), size)]
        # The second round waits for the shards that others took, and makes those whose process has died.
        for timeout in (0, -1):
            for number, shard in enumerate(tqdm(shards, desc="Embedding", unit="shard", disable=bool(timeout) or None)):
                if len(places.missing(shard)):
                    with suppress(Timeout), FileLock(self.folder / f".{number}.lock", timeout=timeout):
                        places.read_new_shards()
                        if len(missing := places.missing(shard)):
                            places.read(self._write(keys[missing], embed(missing.tolist())))
        return places

    def _write(self, keys: np.ndarray, vectors: np.ndarray) -> Path:
        shard = np.empty(len(keys), self.record)
        shard["key"], shard["vector"] = keys.view(self.record["key"]), vectors
        path = self.folder / f"{content_key(keys.tobytes()).hex()}.npy"
        with atomic_file(path) as draft, draft.open("wb") as file:
            np.save(file, shard)
        return path
