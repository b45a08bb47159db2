import json
import shutil
import sys

import numpy as np
import pytest
import torch

from tests.inference.sample_models import random_texts, save, save_identity_model
from topk_train import Predictor
from topk_train.data.featurizers.dense import DenseFeaturizer
from topk_train.errors import UserError
from topk_train.inference import manifest
from topk_train.inference.saved_model import load_model
from topk_train.models.encoders.mlp import MlpEncoder


@pytest.fixture
def folder(indexed_dir, tmp_path):
    return shutil.copytree(indexed_dir, tmp_path / "model")


def edit_manifest(folder, **changes):
    path = folder / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_everything_comes_back(tmp_path):
    names = ["a\nb", "", ' "é" 茶\u2028', "=1"]
    encoder, vectors, counts = MlpEncoder(3, depth=2, width=3), torch.randn(4, 4), np.arange(4)
    encoder.layers[2].weight = encoder.layers[0].weight  # Tied weights share their memory.
    save(tmp_path / "m", encoder, DenseFeaturizer(3), vectors, label_names=names, label_counts=counts)
    seed_state = torch.get_rng_state()
    model = load_model(tmp_path / "m")
    assert torch.equal(torch.get_rng_state(), seed_state)
    assert list(model.label_names) == names and model.label_names[-1] == "=1" and model.label_names[1:3] == names[1:3]
    assert torch.equal(model.label_vectors, vectors) and (model.label_counts == counts).all()
    torch.testing.assert_close(model.encoder.state_dict(), encoder.state_dict())
    assert (model.k, model.train_rows, model.loss, model.encoder.training) == (3, 100, {"name": "lk"}, False)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_tables_are_mapped_and_writing_to_them_spares_the_files(folder):
    model = load_model(folder)
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if str(folder) in line]
    for table in (model.label_vectors, model.encoder.features.weight, torch.from_numpy(model.index.vectors)):
        assert any(int(start, 16) <= table.data_ptr() < int(stop, 16) for start, stop in spans)
        table.zero_()
    assert load_model(folder, verify=True).label_vectors.any()


def test_a_failed_save_keeps_the_old_model(tmp_path):
    folder = save_identity_model(tmp_path / "model")
    with pytest.raises(TypeError):
        save_identity_model(folder, labels=6, loss={"name": object()})
    assert len(load_model(folder).label_vectors) == 4
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_loaded_model_survives_being_replaced(tmp_path):
    predictor = Predictor.load(save_identity_model(tmp_path / "model", label_names=list("abcd")))
    save_identity_model(tmp_path / "model", labels=6)
    assert predictor.predict([[0, 0, 1, 0]], k=1)[0].labels == ["c"]


def test_a_loaded_model_saves_elsewhere_and_over_its_own_folder(folder, tmp_path):
    predictor, texts = Predictor.load(folder), random_texts(20, seed=3)
    expected = predictor.predict(texts, probabilities=True)
    for destination in (folder, tmp_path / "copy", folder):
        predictor.save(destination)
        assert Predictor.load(destination, verify=True).predict(texts, probabilities=True) == expected
    assert predictor.predict(texts, probabilities=True) == expected


@pytest.mark.parametrize("damage", ["missing", "cut", "flipped"])
def test_damage_to_any_file_is_named(folder, damage):
    paths = [path for path in folder.rglob("*") if path.is_file() and path.name != "model.json"]
    assert len(paths) > 5
    for path in paths:
        content = path.read_bytes()
        path.unlink()
        if damage != "missing":
            path.write_bytes(content[:-1] + (b"" if damage == "cut" else bytes([content[-1] ^ 1])))
        with pytest.raises(UserError, match=f"is damaged: .*{path.name}"):
            load_model(folder)
        path.write_bytes(content)


def test_huge_files_are_read_only_on_request(folder, monkeypatch):
    monkeypatch.setattr(manifest, "LARGEST_FILE_ALWAYS_CHECKED", 0)
    path = folder / "labels.safetensors"
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)
    assert len(load_model(folder).label_vectors) == 6000
    with pytest.raises(UserError, match="checksum"):
        load_model(folder, verify=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 99, "written_by": "9.0"}, "format version 99, from topk_train 9.0.*Upgrade"),
        ({"format_version": "1"}, "damaged"),
        ({"format": "other"}, "not a saved model"),
        ({"files": {"../secret": {}}}, "bad entry"),
        ({"index": {}}, "damaged"),
        ({"k": None}, "damaged"),
        ({"k": 0}, "k=0, which must be 1 or more"),
        ({"k": -1}, "k=-1"),
        ({"k": 2.5}, "and whole"),
        ({"k": True}, "k=True"),
        ({"train_rows": float("inf")}, "train_rows=inf"),
        ({"threshold": 7}, "from 0 to 1"),
        ({"index": {"kind": "exact", "k": 0}}, "k=0"),
        ({"index": {"kind": "ivfpq", "k": 3, "probes": 0, "candidates": 50, "recall": 1}}, "probes=0"),
        ({"calibration": {"weights": [float("nan")], "bias": 0, "rows": 1}}, "not finite"),
        ({"featurizer": 5}, "damaged"),
        ({"encoder": []}, "damaged"),
        ({"encoder": {"kind": "bag", "num_features": 3}}, "damaged"),
        ({"encoder": {"kind": "os.system"}}, "unknown encoder"),
    ],
)
def test_a_wrong_manifest_gets_a_message(folder, changes, message):
    edit_manifest(folder, **changes)
    with pytest.raises(UserError, match=message):
        load_model(folder)


def test_a_manifest_that_is_nested_too_deep_gets_a_message(folder):
    (folder / "model.json").write_text("[" * 100_000 + "]" * 100_000)
    with pytest.raises(UserError, match="not JSON"):
        load_model(folder)


@pytest.mark.parametrize("largest_file", [0, 1000, 200_000])
def test_a_full_disk_gets_one_message_and_leaves_the_old_model(folder, largest_file):
    resource, model = pytest.importorskip("resource"), load_model(folder)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, limits[1]))
    try:
        with pytest.raises(UserError, match=r"cannot write the model.*free space"):
            model.changed(k=1).save(folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert load_model(folder).identity == model.identity and list(folder.parent.iterdir()) == [folder]


def test_the_wrong_folder_gets_a_hint(folder):
    for path, message in [(folder.parent, "its model is in"), (folder / "x", "no such folder")]:
        with pytest.raises(UserError, match=message):
            load_model(path)
    (folder / "model.json").write_text('{"format": ')
    with pytest.raises(UserError, match="not JSON"):
        load_model(folder)


@pytest.mark.parametrize("device", ["gpu", "cuda:99"])
def test_a_missing_device_gets_a_message(folder, device):
    with pytest.raises(UserError, match="try device=cpu"):
        load_model(folder, device)
