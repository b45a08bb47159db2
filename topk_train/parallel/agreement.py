"""Checks that all ranks of a job see the same folder, settings and data. A mismatch would otherwise go unnoticed."""

import hashlib
import json
import secrets
from pathlib import Path
from typing import Any

import torch

from topk_train.errors import UserError
from topk_train.parallel.ranks import Ranks


def check_shared_folder(folder: Path, ranks: Ranks, device: torch.device) -> None:
    """Raise a `UserError` on every rank unless all of them see a file that rank 0 writes in `folder`."""
    if ranks.size == 1:
        return
    number = secrets.randbits(62)
    if ranks.rank == 0:
        (folder / f".mark-{number}").touch()
    mark = folder / f".mark-{int(ranks.from_first(torch.tensor(number, device=device)))}"
    seen = torch.cat(ranks.gather(torch.tensor([int(mark.exists())], device=device))).tolist()
    if ranks.rank == 0:
        mark.unlink()
    if not all(seen):
        raise UserError(
            f"rank {seen.index(0)} does not see what rank 0 writes in {folder}; put output_dir on a file system that "
            "all nodes share"
        )


def check_same(facts: dict[str, Any], ranks: Ranks, device: torch.device) -> None:
    """Raise a `UserError` unless all ranks pass the same JSON values. It names the first key that differs."""
    if ranks.size == 1:
        return
    digests = [hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest() for value in facts.values()]
    first, *others = ranks.gather(torch.tensor([int.from_bytes(item[:7]) for item in digests], device=device))
    for rank, other in enumerate(others, 1):
        for name, is_same in zip(facts, (first == other).tolist(), strict=True):
            if not is_same:
                raise UserError(f"ranks 0 and {rank} differ in {name}; give every node the same command and files")
