"""The checkpoint format: a folder of JSON and safetensors that any number of ranks can write and read.

step-000000300/state.json                  format version, progress, and what the run must match to resume
               shared.safetensors          the encoder and its optimiser state
               labels-FIRST-END.safetensors  a range of label vectors, their optimiser state, and their routing
"""

import json
import re
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from topk_train.atomic import DRAFT_SUFFIX, publish_folder, remove_drafts, remove_folder, sync
from topk_train.errors import UserError
from topk_train.ownership import check_replaceable, is_replaceable
from topk_train.parallel.ranks import Ranks
from topk_train.training.module import TopKModule
from topk_train.training.tensor_files import TensorFile, write_tensors

FORMAT_VERSION = 1
STATE_FILE, SHARED_FILE = "state.json", "shared.safetensors"
VECTORS = "head.table.weight"  # Tensors whose names start so have one row per label.
ROUTING = "routing/"
STATE_KEYS = {"shards", "identity", "step", "seconds", "step_seconds", "history", "loss_scaler", "selection"}


def checkpoint_name(step: int) -> str:
    """The name of the checkpoint after so many steps. Such names sort in order of step."""
    return f"step-{step:09d}"


def list_checkpoints(folder: Path) -> list[Path]:
    """The finished checkpoints in `folder`, oldest first."""
    return sorted(path for path in folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name))


def is_checkpoint(folder: Path) -> bool:
    """Whether `folder` is named like a checkpoint, sound or not, and holds no file but a checkpoint's."""
    own_files = rf"{STATE_FILE}|{SHARED_FILE}|labels-\d+-\d+\.safetensors"
    names = [path.name for path in folder.iterdir()]
    has_own_name = re.fullmatch(r"step-\d{9,}", folder.name) is not None
    return has_own_name and SHARED_FILE in names and all(re.fullmatch(own_files, name) for name in names)


def remove_checkpoints(folder: Path, keep: Collection[Path] = ()) -> None:
    """Remove the checkpoints in `folder`, but for those in `keep` and any in which the user has put a file."""
    for checkpoint in list_checkpoints(folder):
        if checkpoint not in keep and is_replaceable(checkpoint, is_checkpoint):
            remove_folder(checkpoint)


def _shard_file(folder: Path, first: int, end: int) -> Path:
    return folder / f"labels-{first}-{end}.safetensors"


def _live_tensors(module: TopKModule) -> dict[str, Tensor]:
    return {**module.state_dict(), **module.optimizer.tensors()}


def _write(tensors: dict[str, Tensor], path: Path) -> None:
    write_tensors(tensors, path)
    shutil.copymode(path.with_name(STATE_FILE), path)  # safetensors writes for the owner alone.
    sync(path)


def _together(action: Callable[[], None], ranks: Ranks, device: torch.device, draft: Path) -> None:
    """Run `action` on every rank and wait for all. If it fails on one, all raise the same error."""
    cause = None
    try:
        action()
    except (OSError, SafetensorError, UserError) as error:
        cause = error
    if ranks.max(torch.tensor(int(cause is not None), device=device)):
        shutil.rmtree(draft, ignore_errors=True)
        # Any rank's message may be the one that the user sees, so each learns the cause.
        own = torch.tensor(list(b"" if cause is None else str(cause).encode(errors="replace")), dtype=torch.uint8)
        text = next((bytes(part.tolist()).decode() for part in ranks.gather_uneven(own.to(device)) if len(part)), "")
        raise UserError(
            f"cannot write a checkpoint in {draft.parent}: {text}. Earlier checkpoints are intact: free some space, "
            "and run again with resume=auto"
        ) from cause


def save_checkpoint(folder: Path, module: TopKModule, state: dict[str, Any]) -> None:
    """Write the module's tensors and the JSON `state` to `folder`, which appears whole or not at all.

    All ranks call this, and must see the same file system. Weights that are not finite are never saved.
    """
    ranks, head, tensors = module.ranks, module.head, _live_tensors(module)
    has_bad_value = any(not tensor.sum().isfinite() for tensor in tensors.values() if tensor.is_floating_point())
    if ranks.max(torch.tensor(int(has_bad_value), device=module.device)):
        raise module.diverged("weights are", module.step)
    shares = [head.shards.share(head.num_labels, rank) for rank in range(head.shards.size)]
    state = {"format_version": FORMAT_VERSION, "shards": [[part.start, part.stop] for part in shares if part], **state}
    draft = folder.with_name(f".{folder.name}{DRAFT_SUFFIX}")

    def begin() -> None:
        if ranks.rank == 0:
            check_replaceable(folder, is_checkpoint)
            remove_drafts(folder.parent)
            draft.mkdir(parents=True)
            (draft / STATE_FILE).write_text(json.dumps(state), encoding="utf-8")

    def fill() -> None:
        if ranks.rank == 0:
            _write({name: item for name, item in tensors.items() if not name.startswith(VECTORS)}, draft / SHARED_FILE)
        if head.labels and (module.is_sharded or ranks.rank == 0):
            rows = {name: item for name, item in tensors.items() if name.startswith(VECTORS)}
            routing = {ROUTING + name: item for name, item in head.routing_state().items()}
            _write(rows | routing, _shard_file(draft, head.labels.start, head.labels.stop))

    def publish() -> None:
        if ranks.rank == 0:
            publish_folder(draft, folder)

    for action in (begin, fill, publish):
        _together(action, ranks, module.device, draft)


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (FileNotFoundError, NotADirectoryError, SafetensorError, LookupError, TypeError, ValueError) as error:
        raise UserError(
            f"the checkpoint {folder} is damaged ({type(error).__name__}: {error}). Move it away, and resume=auto "
            "continues from the one before it, or else from the start"
        ) from error
    except (MemoryError, OSError, RuntimeError) as error:  # torch raises the last when an allocation or a map fails.
        cause = str(error).partition("\n")[0] or "out of memory"
        raise UserError(
            f"cannot load the checkpoint {folder} ({cause}). It shows no sign of damage, so keep it. If memory ran "
            "out, free some, or resume on more ranks with strategy=sharded"
        ) from error


def read_state(folder: Path) -> dict[str, Any]:
    """Read and check a checkpoint's `state.json`."""
    with _reading(folder):
        state = json.loads((folder / STATE_FILE).read_text(encoding="utf-8"))
        if state["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{folder} has checkpoint format {state['format_version']}, and this topk_train reads up to "
                f"{FORMAT_VERSION}; upgrade it"
            )
        if missing := STATE_KEYS - state.keys():
            raise ValueError(f"{STATE_FILE} lacks {', '.join(sorted(missing))}")
        return state


def _fill(target: Tensor, saved: Tensor, name: str) -> None:
    if target.shape != saved.shape:  # copy_ would broadcast.
        raise ValueError(f"{name} has the shape {tuple(saved.shape)}, where this run has {tuple(target.shape)}")
    target.copy_(saved)


def _copy_label_rows(folder: Path, labels: range, targets: dict[str, Tensor]) -> dict[str, Tensor]:
    """Fill `targets` with the rows of `labels`, through memory maps. Returns any routing saved for just them."""
    routing, copied = {}, 0
    for first, end in read_state(folder)["shards"]:
        low, high = max(first, labels.start), min(end, labels.stop)
        if low < high:
            saved = TensorFile(_shard_file(folder, first, end))
            for name, target in targets.items():
                rows = saved.read(name, range(low - first, high - first))
                _fill(target[low - labels.start : high - labels.start], rows, name)
            if (first, end) == (labels.start, labels.stop):
                names = [name for name in saved.names if name.startswith(ROUTING)]
                routing = {name.removeprefix(ROUTING): saved.read(name).clone() for name in names}
            copied += high - low
    if copied != len(labels):
        raise ValueError(f"it holds {copied} of {len(labels)} label vectors")
    return routing


@torch.no_grad()
def load_tensors(folder: Path, module: TopKModule) -> None:
    """Load weights, optimiser state and routing, whatever ranks and strategy saved them."""
    with _reading(folder):
        file = TensorFile(folder / SHARED_FILE)
        shared = {name: file.read(name) for name in file.names}
        module.optimizer.load_dense_tensors(shared)
        tensors = _live_tensors(module)
        for name, tensor in tensors.items():
            if not name.startswith(VECTORS):
                _fill(tensor, shared[name], name)
        rows = {name: tensor for name, tensor in tensors.items() if name.startswith(VECTORS)}
        module.head.load_routing_state(_copy_label_rows(folder, module.head.labels, rows))


def read_label_vectors(folder: Path, num_labels: int, dim: int) -> Tensor:
    """All shards' vectors as one float32 table."""
    vectors = torch.empty(num_labels, dim)
    with _reading(folder):
        _copy_label_rows(folder, range(num_labels), {VECTORS: vectors})
    return vectors
