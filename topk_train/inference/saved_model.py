"""A trained model as one folder: written atomically, free of pickle, and loaded through memory maps."""

import copy
import shutil
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np
from safetensors import SafetensorError

from topk_train.atomic import atomic_folder, published
from topk_train.data.featurizers.base import Featurizer, load_featurizer, save_featurizer
from topk_train.errors import UserError
from topk_train.inference.calibration import Calibration
from topk_train.inference.index import LabelIndex
from topk_train.inference.label_files import Labels, read_labels, write_labels
from topk_train.inference.manifest import (
    MANIFEST_FILE,
    checked_number,
    damaged,
    identity_of,
    in_one_line,
    is_saved_model,
    read_manifest,
    write_manifest,
)
from topk_train.inference.mapped_arrays import map_arrays, write_arrays
from topk_train.inference.row_encoders import ARRAY_ENCODERS, RowEncoder, TorchEncoder, row_encoder_for
from topk_train.inference.second_stage import SecondStage
from topk_train.ownership import check_replaceable

if TYPE_CHECKING:
    import torch

    from topk_train.models.encoder import Encoder

ENCODER_FILE, HISTORY_FILE = "encoder.safetensors", "history.safetensors"
FEATURIZER_FOLDER, SECOND_STAGE_FOLDER = "featurizer", "second_stage"
ON_DEMAND: Any = None  # For `encoder` and `label_vectors`, in a model that is given `row_encoder` and `index`.
_SIGNS_OF_DAMAGE = (
    *(LookupError, TypeError, ValueError, AttributeError, ArithmeticError),
    *(RuntimeError, SafetensorError, FileNotFoundError),
)

AllowedImports: TypeAlias = bool | Collection[str]
OwnEncoder: TypeAlias = "torch.nn.Module | Callable[[], torch.nn.Module]"


@dataclass(frozen=True, eq=False, repr=False)
class SavedModel:
    """A trained model in memory, fresh from training or opened by `load_model`.

    Answers come from `row_encoder` and `index`. The torch objects `encoder`, `label_vectors` and `device` are made when
    they are first asked for. Their tensors are copy-on-write maps of the files, or float32 copies of narrowed tables,
    so training them further never changes the files.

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
        device: Where exact search runs, and any encoder that needs torch.
        second_stage: Orders the best labels anew, by more evidence; None if the first stage answers alone.
        label_texts: What each label is called in words, or None. A label without a text has "".
        history: Named arrays that a run which continues this model needs. Answers do not depend on them.
        subsets: The ascending label ids of each named subset, for `only`.
        threshold: The probability under which labels are dropped, unless a query gives its own; or None.
        row_encoder: The encoder in the form that answers. By default it is made from `encoder`.
    """

    encoder: "Encoder"
    featurizer: Featurizer
    label_vectors: "torch.Tensor"
    label_names: Sequence[str] | None
    label_counts: np.ndarray
    train_rows: int
    k: int
    loss: dict[str, Any]
    index: LabelIndex
    calibration: Calibration | None
    device: "torch.device"
    second_stage: SecondStage | None = None
    label_texts: Sequence[str] | None = None
    history: Mapping[str, np.ndarray] = field(default_factory=dict)
    subsets: Mapping[str, np.ndarray] = field(default_factory=dict)
    threshold: float | None = None
    row_encoder: RowEncoder = ON_DEMAND

    def __post_init__(self) -> None:
        state = vars(self)
        encoder, vectors = state.pop("encoder", None), state.pop("label_vectors", None)
        if "device" in state:
            state["_device_name"] = str(state.pop("device"))
        # `dataclasses.replace` hands back what `__getattr__` made, which must not displace the narrowed tables.
        if encoder is not None and (self.row_encoder is None or encoder is not vars(self.row_encoder).get("module")):
            state["row_encoder"] = row_encoder_for(encoder, state["_device_name"])
        if vectors is not None and vectors is not vars(self.index).get("tensor"):
            state["index"] = replace(self.index, vectors=vectors.detach().float().cpu().contiguous().numpy())

    if not TYPE_CHECKING:  # A type checker would take it to allow any attribute.

        def __getattr__(self, name: str) -> Any:
            if name == "encoder":
                return self.row_encoder.module.to(self.device)
            if name == "label_vectors":
                return self.index.tensor
            if name == "device":
                return resolve_device(self._device_name)
            raise AttributeError(f"'SavedModel' object has no attribute {name!r}")

    def __repr__(self) -> str:
        return f"SavedModel({self.row_encoder.spec()['kind']}, {len(self.label_counts):,} labels, k={self.k})"

    def changed(self, **attributes: Any) -> Self:
        """A copy with other values for some attributes. Unlike `dataclasses.replace`, it makes no torch object."""
        model = copy.copy(self)
        vars(model).update(attributes)
        vars(model).pop("identity", None)
        model.__post_init__()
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

    def save(self, folder: Path | str) -> None:
        """Write the folder that `load_model` reads, atomically.

        A saved model there is replaced, even the one that this maps. Anything else raises `UserError`, and is kept.
        """
        folder = Path(folder).expanduser()
        check_replaceable(folder, is_saved_model, "save the model in another folder")
        try:
            with atomic_folder(folder) as draft:
                self._write(draft)
        except (OSError, SafetensorError, RuntimeError) as error:  # safetensors and FAISS have errors of their own.
            raise UserError(
                f"cannot write the model to {folder} ({in_one_line(error)}); what was there is unchanged. Check the "
                "free space and the permissions. A training run then finishes from its checkpoint with resume=auto"
            ) from error

    def _write(self, folder: Path) -> None:
        write_labels(
            folder, Labels(self.index.vectors, self.label_counts, self.label_names, self.label_texts, self.subsets)
        )
        self.row_encoder.save(folder / ENCODER_FILE)
        if self.history:
            write_arrays(folder / HISTORY_FILE, dict(sorted(self.history.items())))
        settings = {
            "labels": len(self.index.vectors),
            "k": int(self.k),
            "train_rows": int(self.train_rows),
            "loss": self.loss,
            "encoder": self.row_encoder.spec(),
            "featurizer": save_featurizer(self.featurizer, folder / FEATURIZER_FOLDER),
            "index": self.index.save(folder),
            "calibration": None if self.calibration is None else asdict(self.calibration),
            "second_stage": self.second_stage and self.second_stage.save(folder / SECOND_STAGE_FOLDER),
            "threshold": self.threshold,
        }
        write_manifest(folder, settings)
        # safetensors may write for the owner alone, and a server often runs as another user.
        for path in folder.rglob("*.safetensors"):
            shutil.copymode(folder / MANIFEST_FILE, path)


def resolve_device(device: "torch.device | str") -> "torch.device":
    """The device with this name; `auto` is a GPU if there is one. Raises `UserError` if it cannot be used."""
    from topk_train.inference.torch_modules import usable_device

    return usable_device(device)


def save_model(
    folder: Path | str,
    *,
    encoder: "Encoder",
    featurizer: Featurizer,
    label_vectors: "torch.Tensor",
    label_names: Sequence[str] | None,
    label_counts: np.ndarray,
    train_rows: int,
    k: int,
    loss: dict[str, Any],
    index: LabelIndex,
    calibration: Calibration | None,
    **more: Any,
) -> None:
    """`SavedModel.save`, for a model that is given by its attributes."""
    parts = encoder, featurizer, label_vectors, label_names, label_counts, train_rows, k, loss, index, calibration
    SavedModel(*parts, resolve_device("cpu"), **more).save(folder)


def _assemble(folder: Path, manifest: dict[str, Any], encoder: RowEncoder, device: Any) -> SavedModel:
    """The model in `folder`. Format 1 lacks the settings that are read with `get`."""
    labels = read_labels(folder, encoder.dim)
    calibration, second_stage = manifest["calibration"], manifest.get("second_stage")
    has_threshold = manifest.get("threshold") is not None
    return SavedModel(
        encoder=ON_DEMAND,
        row_encoder=encoder,
        featurizer=load_featurizer(folder / FEATURIZER_FOLDER, manifest["featurizer"]),
        label_vectors=ON_DEMAND,
        label_names=labels.names,
        label_counts=labels.counts,
        train_rows=checked_number(manifest, "train_rows", 0),
        k=checked_number(manifest, "k", 1),
        loss=dict(manifest["loss"]),
        index=LabelIndex.load(folder, manifest["index"], labels.vectors, device),
        calibration=None if calibration is None else Calibration.from_json(calibration),
        device=device,
        second_stage=None if second_stage is None else SecondStage.load(folder / SECOND_STAGE_FOLDER, second_stage),
        label_texts=labels.texts,
        history=map_arrays(folder / HISTORY_FILE) if HISTORY_FILE in manifest["files"] else {},
        subsets=labels.subsets,
        threshold=checked_number(manifest, "threshold", 0, 1, int | float) if has_threshold else None,
    )


def _open(
    folder: Path, manifest: dict[str, Any], device: Any, allow_imports: AllowedImports, own_encoder: Any
) -> SavedModel:
    spec = manifest["encoder"]
    if own_encoder is not None and spec["kind"] != "external":
        raise UserError(f"the model in {folder} has the built-in encoder {spec['kind']!r}; leave encoder= out")
    encoder: RowEncoder
    if spec["kind"] in ARRAY_ENCODERS:
        # Looking for a GPU would import torch, which takes longer than thousands of answers.
        device = "cpu" if str(device) in ("auto", "cpu") else resolve_device(device)
        encoder = ARRAY_ENCODERS[spec["kind"]](spec, map_arrays(folder / ENCODER_FILE))
    else:
        from topk_train.inference.torch_modules import load_module

        device = resolve_device(device)
        encoder = TorchEncoder(load_module(folder / ENCODER_FILE, spec, allow_imports, own_encoder).to(device), device)
    model = _assemble(folder, manifest, encoder, device)
    if hasattr(model.featurizer, "to"):  # It runs a frozen network.
        model.featurizer.to(model.device)
    return model


def load_model(
    folder: Path | str,
    device: "torch.device | str" = "cpu",
    *,
    verify: bool = False,
    allow_imports: AllowedImports = (),
    encoder: "OwnEncoder | None" = None,
) -> SavedModel:
    """Open a saved model. Code that the folder names is imported only if `allow_imports` allows it.

    Args:
        folder: The `model` folder of a training run, or a folder that `save_model` wrote.
        device: Where exact search runs, and any encoder that needs torch. For other encoders, `auto` is the CPU.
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
    folder = published(Path(folder).expanduser())
    manifest = read_manifest(folder, verify)
    try:
        model = _open(folder, manifest, device, allow_imports, encoder)
        vars(model)["identity"] = identity_of(manifest)
    except UserError:
        raise
    except _SIGNS_OF_DAMAGE as error:
        raise damaged(folder, f"its files do not fit {MANIFEST_FILE} ({in_one_line(error)})") from error
    return model
