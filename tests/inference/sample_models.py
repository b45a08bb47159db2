"""Small saved models, made without training: each label's vector is the sum of its rows' embeddings."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image

from topk_train.data.featurizers.dense import DenseFeaturizer
from topk_train.data.featurizers.image import ImageFeaturizer
from topk_train.data.featurizers.text import TextFeaturizer
from topk_train.data.files import load_files
from topk_train.data.in_memory import from_arrays
from topk_train.inference.calibration import Calibration, fit_calibration
from topk_train.inference.index import build_index
from topk_train.inference.saved_model import save_model
from topk_train.metrics import find_hits
from topk_train.models.encoder import build_encoder
from topk_train.models.encoders.bag import BagEncoder
from topk_train.models.encoders.mlp import MlpEncoder
from topk_train.models.inputs import to_inputs

SAMPLES = Path(__file__).parents[2] / "data" / "samples"
COLOURS = ["red", "green", "blue"]


def save(folder, encoder, featurizer, vectors, *, k=3, index=None, **overrides):
    settings = {
        "label_names": None,
        "label_counts": np.ones(len(vectors), np.int64),
        "train_rows": 100,
        "loss": {"name": "lk"},
        "index": index or build_index(vectors.numpy(), vectors.numpy()[:1], k, kind="exact"),
        "calibration": Calibration((0.5, 0.5), 0.0, 10),
    }
    save_model(folder, encoder=encoder, featurizer=featurizer, label_vectors=vectors, k=k, **settings | overrides)
    return folder


def save_kitchen_model(folder, file="kitchen.jsonl", dim=64, index_kind="exact", **reading):
    torch.manual_seed(0)
    dataset = load_files(SAMPLES / file, SAMPLES / file, cache=False, **reading)
    encoder = BagEncoder.for_dataset(dataset, dim=dim)[0].eval()
    hidden, labels = encoder(to_inputs(dataset.train.features)), dataset.train.labels
    rows = torch.from_numpy(np.repeat(np.arange(len(labels)), labels.lengths))
    vectors = torch.zeros(dataset.num_labels, dim).index_add(0, torch.tensor(labels.ids).long(), hidden[rows])
    index = build_index(vectors.numpy(), hidden.numpy(), 3, kind=index_kind)
    scores, ids = index.search(hidden, 3)
    return save(
        folder,
        encoder,
        dataset.featurizer,
        vectors,
        index=index,
        label_names=dataset.label_names,
        label_counts=dataset.label_counts,
        train_rows=len(labels),
        calibration=fit_calibration(scores, find_hits(ids, labels)),
    )


def save_identity_model(folder, labels=4, **overrides):
    """Its input is the row of scores."""
    encoder = MlpEncoder(labels, depth=0, bias=False)
    return save(folder, encoder, DenseFeaturizer(labels), torch.eye(labels), **overrides)


def random_texts(count, seed):
    rng = np.random.default_rng(seed)
    return [" ".join(f"w{word}" for word in rng.integers(300, size=rng.integers(1, 8))) for _ in range(count)]


def save_indexed_model(folder):
    """Random weights, and enough labels for FAISS. It reads `random_texts`."""
    torch.manual_seed(0)
    texts = random_texts(300, seed=0)
    featurizer = TextFeaturizer.fit(texts)
    encoder, vectors = BagEncoder(featurizer.num_features, dim=16).eval(), torch.randn(6000, 16)
    encoder.features.weight.normal_()
    index = build_index(vectors.numpy(), encoder(to_inputs(featurizer.transform(texts))).numpy(), 3, recall_target=0.9)
    assert index.codes is not None
    return save(folder, encoder, featurizer, vectors, index=index, label_names=[f"é{n}" for n in range(6000)])


def save_table_model(folder):
    """It reads records of a note, a shop and a price. Its weights are random."""
    torch.manual_seed(0)
    records = [{"note": f"green tea {n}", "shop": "ab"[n % 2], "price": n / 2} for n in range(20)]
    roles = {"text_columns": ["note"], "category_columns": ["shop"], "number_columns": ["price"]}
    featurizer = from_arrays(records, [0, 1] * 10, **roles).featurizer
    encoder = BagEncoder(featurizer.num_features, dim=16).eval()
    encoder.features.weight.normal_()
    return save(folder, encoder, featurizer, torch.randn(30, 16))


def save_colour_model(folder):
    """A small image network whose labels red, green and blue are the embeddings of those plain colours."""
    torch.manual_seed(0)
    featurizer = ImageFeaturizer(32)
    encoder = build_encoder({"kind": "small_cnn", "image_size": 32, "width": 4, "dim": 16}).eval()
    with torch.no_grad():
        hidden = encoder(to_inputs(featurizer.transform([Image.new("RGB", (32, 32), name) for name in COLOURS])))
    return save(folder, encoder, featurizer, torch.linalg.pinv(hidden).T.contiguous(), k=1, label_names=COLOURS)
