"""A trained model as one folder: written atomically, free of pickle, and loaded through memory maps."""

import copy
import shutil
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors import numpy as numpy_files
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from topk_train.atomic import atomic_folder, published
from topk_train.data.featurizers.base import Featurizer, load_featurizer, save_featurizer
from topk_train.errors import UserError
from topk_train.inference.calibration import Calibration
from topk_train.inference.index import LabelIndex
from topk_train.inference.label_names import LabelNames, write_label_names
from topk_train.inference.manifest import (
    MANIFEST_FILE,
    damaged,
    identity_of,
    is_saved_model,
    read_manifest,
    write_manifest,
)
from topk_train.inference.second_stage import SecondStage
from topk_train.models.encoder import Encoder, build_encoder
from topk_train.ownership import check_replaceable

ENCODER_FILE, LABELS_FILE, NAMES_FILE = "encoder.safetensors", "labels.safetensors", "label_names.jsonl"
TEXTS_FILE, HISTORY_FILE = "label_texts.jsonl", "history.safetensors"
FEATURIZER_FOLDER, SECOND_STAGE_FOLDER = "featurizer", "second_stage"

AllowedImports: TypeAlias = bool | Collection[str]
OwnEncoder: TypeAlias = nn.Module | Callable[[], nn.Module]


@dataclass(frozen=True)
class SavedModel:
    """A trained model in memory, fresh from training or opened by `load_model`.

    An opened model's tensors are copy-on-write maps of its files: training them further never changes the files.

    Attributes:
        encoder: Maps features to vectors of size dim. It is in evaluation mode, on `device`.
        featurizer: Turns raw inputs into those features.
        label_vectors: float32, shape (labels, dim), always on the CPU.
        label_names: The name of each label, or None if a label's name is its id.
        label_counts: The number of training rows of each label, shape (labels,).
        train_rows: The number of training rows.
        k: The cut-off that the model was trained for.
        loss: The loss's `name` and its options, as JSON values.
        index: Finds the best labels for a vector.
        calibration: Turns scores into probabilities, if validation rows were there to fit it.
        device: Where the encoder and exact search run.
        second_stage: Orders the best labels anew, by more evidence; None if the first stage answers alone.
        label_texts: What each label is called in words, or None. A label without a text has "".
        history: Named arrays that a run which continues this model needs. Answers do not depend on them.
        subsets: The ascending label ids of each named subset, for `only`.
        threshold: The probability under which labels are dropped, unless a query gives its own; or None.
    """

    encoder: Encoder
    featurizer: Featurizer
    label_vectors: Tensor
    label_names: Sequence[str] | None
    label_counts: np.ndarray
    train_rows: int
    k: int
    loss: dict[str, Any]
    index: LabelIndex
    calibration: Calibration | None
    device: torch.device
    second_stage: SecondStage | None = None
    label_texts: Sequence[str] | None = None
    history: Mapping[str, np.ndarray] = field(default_factory=dict)
    subsets: Mapping[str, np.ndarray] = field(default_factory=dict)
    threshold: float | None = None

    def changed(self, **attributes: Any) -> Self:
        """A copy with other values for some attributes, which shares the rest."""
        model = copy.copy(self)
        vars(model).update(attributes)
        vars(model).pop("identity", None)
        return model

    @cached_property
    def identity(self) -> str:
        """A short digest of the model's saved form. A model that has none yet is written to a temporary folder."""
        with tempfile.TemporaryDirectory() as folder:
            self.save(Path(folder, "model"))
            return identity_of(read_manifest(Path(folder, "model")))

    @property
    def is_calibrated(self) -> bool:
        """Whether the model can give probabilities."""
        return self.calibration is not None and self.calibration.rows > 0

    def __getstate__(self) -> dict[str, Any]:
        # The index shares the table's memory. Pickle would write the tensor and the array, and so double the table.
        is_shared = self.label_vectors.data_ptr() == self.index.vectors.ctypes.data
        return {**vars(self), "label_vectors": None if is_shared else self.label_vectors}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if state["label_vectors"] is None:
            vars(self)["label_vectors"] = torch.from_dlpack(self.index.vectors)

    def save(self, folder: Path | str) -> None:
        """Write the folder that `load_model` reads, in place of any model there, even the one that this maps."""
        save_model(
            folder,
            encoder=self.encoder,
            featurizer=self.featurizer,
            label_vectors=self.label_vectors,
            label_names=self.label_names,
            label_counts=self.label_counts,
            train_rows=self.train_rows,
            k=self.k,
            loss=self.loss,
            index=self.index,
            calibration=self.calibration,
            second_stage=self.second_stage,
            label_texts=self.label_texts,
            history=self.history,
            subsets=self.subsets,
            threshold=self.threshold,
        )


def resolve_device(device: torch.device | str) -> torch.device:
    """The device with this name; `auto` is a GPU if there is one. Raises `UserError` if it cannot be used."""
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        cause = str(error).splitlines()[0]
        raise UserError(f"cannot use device {str(device)!r} ({cause}); try device=cpu") from error


def _unshared_state(encoder: Encoder) -> dict[str, Tensor]:
    """The encoder's tensors on the CPU. Tied weights are written twice, since safetensors refuses shared memory."""
    state, storages = {}, set()
    for name, tensor in encoder.state_dict().items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        state[name] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    return state


def save_model(
    folder: Path | str,
    *,
    encoder: Encoder,
    featurizer: Featurizer,
    label_vectors: Tensor,
    label_names: Sequence[str] | None,
    label_counts: np.ndarray,
    train_rows: int,
    k: int,
    loss: dict[str, Any],
    index: LabelIndex,
    calibration: Calibration | None,
    second_stage: SecondStage | None = None,
    **more: Any,
) -> None:
    """Write a model into `folder`, atomically. The other arguments are the attributes of `SavedModel`.

    A saved model in `folder` is replaced. Anything else there raises `UserError`, and is left as it is.
    """
    folder = Path(folder).expanduser()
    check_replaceable(folder, is_saved_model, "save the model in another folder")
    labels = {
        "vectors": label_vectors.detach().to("cpu", torch.float32).contiguous(),
        "counts": torch.tensor(label_counts, dtype=torch.int64),
    }
    with atomic_folder(folder) as draft:
        if label_names is not None:
            labels["name_offsets"] = torch.from_numpy(write_label_names(draft / NAMES_FILE, label_names))
        if more.get("label_texts") is not None:
            labels["text_offsets"] = torch.from_numpy(write_label_names(draft / TEXTS_FILE, more["label_texts"]))
        labels |= {f"subset.{name}": torch.tensor(ids) for name, ids in more.get("subsets", {}).items()}
        if more.get("history"):
            history = {name: np.ascontiguousarray(array) for name, array in more["history"].items()}
            numpy_files.save_file(history, draft / HISTORY_FILE)
        save_file(labels, draft / LABELS_FILE)
        save_file(_unshared_state(encoder), draft / ENCODER_FILE)
        settings = {
            "labels": len(label_vectors),
            "k": int(k),
            "train_rows": int(train_rows),
            "loss": loss,
            "encoder": encoder.spec(),
            "featurizer": save_featurizer(featurizer, draft / FEATURIZER_FOLDER),
            "index": index.save(draft),
            "calibration": None if calibration is None else asdict(calibration),
            "second_stage": None if second_stage is None else second_stage.save(draft / SECOND_STAGE_FOLDER),
            "threshold": more.get("threshold"),
        }
        write_manifest(draft, settings)
        # safetensors may write for the owner alone, and a server often runs as another user.
        for path in draft.rglob("*.safetensors"):
            shutil.copymode(draft / MANIFEST_FILE, path)


def _in_one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.300}"


def _load_encoder(
    folder: Path, spec: dict[str, Any], allow_imports: AllowedImports, module: OwnEncoder | None
) -> Encoder:
    """The encoder with its saved weights, in evaluation mode."""
    weights = load_file(folder / ENCODER_FILE)
    if spec["kind"] != "external":
        if module is not None:
            raise UserError(f"the model in {folder} has the built-in encoder {spec['kind']!r}; leave encoder= out")
        encoder = build_encoder(spec)
        encoder.load_state_dict(weights, assign=True)
        return encoder.eval()
    # The files have passed their checksums, so a failure here comes from the user's code and not from damage.
    try:
        encoder = build_encoder(spec, allow_imports=allow_imports, module=module)
        encoder.load_state_dict(weights, assign=True)
    except (TypeError, RuntimeError) as error:
        raise UserError(
            f"cannot rebuild your encoder for the model in {folder} ({_in_one_line(error)}); "
            "pass a module with the layers and sizes that it had in training as encoder="
        ) from error
    return encoder.eval()


def _assemble(folder: Path, manifest: dict[str, Any], encoder: Encoder, device: torch.device) -> SavedModel:
    labels = load_file(folder / LABELS_FILE)
    vectors, counts = labels["vectors"], labels["counts"].numpy()
    names = LabelNames(folder / NAMES_FILE, labels["name_offsets"].numpy()) if "name_offsets" in labels else None
    if vectors.shape != (len(counts), encoder.dim) or (names is not None and len(names) != len(counts)):
        raise damaged(folder, "its label vectors, label names and encoder differ in size")
    if int(manifest["k"]) < 1:
        raise damaged(folder, f"{MANIFEST_FILE} gives k={manifest['k']}, which must be 1 or more")
    fitted = manifest["calibration"]
    second_stage = manifest.get("second_stage")  # Format 1 has none.
    return SavedModel(
        encoder=encoder,
        featurizer=load_featurizer(folder / FEATURIZER_FOLDER, manifest["featurizer"]),
        label_vectors=vectors,
        label_names=names,
        label_counts=counts,
        train_rows=int(manifest["train_rows"]),
        k=int(manifest["k"]),
        loss=dict(manifest["loss"]),
        index=LabelIndex.load(folder, manifest["index"], vectors.numpy(), device),
        calibration=None if fitted is None else Calibration(tuple(fitted["weights"]), fitted["bias"], fitted["rows"]),
        device=device,
        second_stage=second_stage and SecondStage.load(folder / SECOND_STAGE_FOLDER, second_stage),
        label_texts=LabelNames(folder / TEXTS_FILE, labels["text_offsets"].numpy())
        if "text_offsets" in labels
        else None,
        history=numpy_files.load_file(folder / HISTORY_FILE) if HISTORY_FILE in manifest["files"] else {},
        subsets={key[7:]: ids.numpy() for key, ids in labels.items() if key.startswith("subset.")},
        threshold=manifest.get("threshold"),
    )


def load_model(
    folder: Path | str,
    device: torch.device | str = "cpu",
    *,
    verify: bool = False,
    allow_imports: AllowedImports = (),
    encoder: OwnEncoder | None = None,
) -> SavedModel:
    """Open a saved model. Code that the folder names is imported only if `allow_imports` allows it.

    Args:
        folder: The `model` folder of a training run, or a folder that `save_model` wrote.
        device: Where the encoder and exact search run.
        verify: Also read the files over 512 MiB, to compare their checksums.
        allow_imports: For a model with your own encoder: the packages that it may be imported from, or True for any.
        encoder: Instead, a module like the one that was trained, or a function that makes one. It is not changed.

    Raises:
        UserError: If the folder is no model, is damaged, or names code that is not allowed.
    """
    is_list_of_names = isinstance(allow_imports, Collection) and all(isinstance(name, str) for name in allow_imports)
    if not (isinstance(allow_imports, bool) or is_list_of_names):
        raise UserError(f"allow_imports must be a list of package names, or true; got {allow_imports!r:.80}")
    if not (encoder is None or callable(encoder)):
        raise UserError(f"encoder must be a torch.nn.Module, or a function that makes one; got {encoder!r:.80}")
    folder, device = published(Path(folder).expanduser()), resolve_device(device)
    manifest = read_manifest(folder, verify)
    try:
        # Drawing weights that are then replaced must not move the caller's seed.
        with torch.random.fork_rng(devices=[]):
            trained_encoder = _load_encoder(folder, manifest["encoder"], allow_imports, encoder)
            model = _assemble(folder, manifest, trained_encoder, device)
    except UserError:
        raise
    except (KeyError, TypeError, ValueError, RuntimeError, SafetensorError, FileNotFoundError) as error:
        raise damaged(folder, f"its files do not fit {MANIFEST_FILE} ({_in_one_line(error)})") from error
    vars(model)["identity"] = identity_of(manifest)
    model.encoder.to(device)
    if hasattr(model.featurizer, "to"):  # It runs a frozen network.
        model.featurizer.to(device)
    return model
