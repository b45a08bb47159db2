"""The folder that the server takes its models from."""

import logging
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from topk_train.atomic import published, scratch_path
from topk_train.errors import UserError
from topk_train.inference.manifest import MANIFEST_FILE, read_manifest
from topk_train.inference.predictor import Predictor
from topk_train.models.reranking.loops import compile_now
from topk_train.server.app import column_roles

log = logging.getLogger(__name__)


@contextmanager
def private_folder(purpose: str) -> Iterator[Path]:
    """An empty temporary folder. If the server is killed, the next one to start removes it."""
    with scratch_path(Path(tempfile.gettempdir(), f"topk_train-{purpose}")) as folder:
        folder.mkdir(0o700)
        yield folder


def warm_up(predictor: Predictor) -> None:
    """Ask the model once, so that no client pays for first-use costs or is the first to meet a fault."""
    compile_now()
    index = predictor.model.index
    index.search(np.ones((1, index.vectors.shape[1])), index.k)
    first = np.zeros(1, np.int64)
    (name,), kind = predictor.texts_of(first) or predictor.names_of(first), predictor.input_kind
    if kind == "columns":
        predictor.predict([dict.fromkeys(column_roles(predictor.model.featurizer))])
    elif (sample := {"text": name, "history": [name], "sparse": {"1": 1}}.get(kind)) is not None:
        predictor.predict([sample])


@dataclass(frozen=True)
class ModelSource:
    """Where the models come from, and how they are opened.

    Attributes:
        folder: A saved model, or a link to one. It is looked at anew for each swap.
        load: Opens a folder, and checks even its largest files if told so. Several workers need it to be picklable.
        private_copy: Serve a copy. Weights are memory-mapped, so writing over the files in use would crash the server.
    """

    folder: Path
    load: Callable[[Path, bool], Predictor]
    private_copy: bool = True

    @contextmanager
    def snapshot(self) -> Iterator[Path]:
        """Yield a folder with the model that is in `folder` now."""
        source = published(self.folder)
        names = [MANIFEST_FILE, *read_manifest(source)["files"]]
        with ExitStack() as stack:
            if self.private_copy:
                try:
                    copy = stack.enter_context(private_folder("served-model"))
                    for name in names:
                        (copy / name).parent.mkdir(parents=True, exist_ok=True)
                        shutil.copyfile(source / name, copy / name)
                    source = copy
                except OSError as error:
                    stack.close()
                    log.warning("Cannot copy the model to TMPDIR (%s), so never write over its files.", error.strerror)
            yield source.resolve()

    def open(self, snapshot: Path, verify: bool) -> Predictor:
        """The model in `snapshot`, once it has answered."""
        try:
            predictor = self.load(snapshot, verify)
            warm_up(predictor)
        except UserError as error:
            raise UserError(str(error).replace(str(snapshot), str(self.folder))) from error
        return predictor
