import shutil

import numpy as np
import pytest
from PIL import Image

from topk_train.data.root import data_root
from topk_train.data.sets import image_folders
from topk_train.data.sets.image_folders import load_image_folders
from topk_train.data.sets.image_sets import interleaved
from topk_train.errors import UserError

COLOURS = {"blue": (0, 0, 255), "grün (1)": (0, 255, 0), "red": (255, 0, 0)}


def paint(folder, counts):
    for name, count in counts.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            Image.new("RGB", (10 + index, 20), COLOURS.get(name, 0)).save(folder / name / f"{index}.PNG")


@pytest.fixture
def root(tmp_path):
    paint(tmp_path / "set" / "train", dict.fromkeys(COLOURS, 10))
    paint(tmp_path / "set" / "test", {"red": 2})
    return tmp_path / "set"


def test_each_image_keeps_its_class_and_stays_on_the_disk(root):
    dataset = load_image_folders(str(root), image_size=8, val_fraction=0.2)
    assert dataset.label_names == list(COLOURS)
    for split, counts in [(dataset.train, [8, 8, 8]), (dataset.val, [2, 2, 2]), (dataset.test, [0, 0, 2])]:
        assert np.bincount(split.labels.ids).tolist() == counts
        assert isinstance(split.features.dense, np.memmap)
        assert split.features.dense.shape[1:] == (8, 8, 3)
        assert (split.features.dense == np.array(list(COLOURS.values()))[split.labels.ids, None, None]).all()


def test_a_val_folder_is_used_and_its_new_classes_get_ids_past_the_end(root, caplog):
    paint(root / "val", {"black": 1, "blue": 1})
    shutil.rmtree(root / "test")
    dataset = load_image_folders(str(root))
    assert (len(dataset.train), sorted(dataset.val.labels.ids), dataset.test) == (30, [0, 3], None)
    assert dataset.num_labels == 3
    assert "'black'" in caplog.text


def test_the_cap_keeps_the_classes_in_proportion(root):
    dataset = load_image_folders(str(root), max_rows=6)
    assert np.bincount(dataset.train.labels.ids).tolist() == [2, 2, 2]
    assert dataset.fingerprint != load_image_folders(str(root)).fingerprint


def test_interleaving_starts_with_every_class():
    labels = np.repeat([0, 1, 3], [1, 100, 10])
    order = interleaved(labels)
    assert sorted(order) == list(range(111))
    assert labels[order[:3]].tolist() == [0, 1, 3]
    assert np.bincount(labels[order[-55:]]).tolist() == [0, 50, 0, 5]


def test_the_cache_is_reused_until_a_file_changes(root, monkeypatch):
    first = load_image_folders(str(root))
    with monkeypatch.context() as patch:
        patch.delattr(image_folders, "square_pixels")
        assert load_image_folders(str(root)).fingerprint == first.fingerprint
    assert load_image_folders(shutil.copytree(root, root.with_name("copy"))).fingerprint == first.fingerprint
    Image.new("RGB", (50, 50)).save(root / "train" / "red" / "0.PNG")
    assert load_image_folders(str(root)).fingerprint != first.fingerprint


def test_a_damaged_cache_is_named(root):
    load_image_folders(str(root))
    for path in data_root().rglob("pixels.npy"):
        path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(UserError, match="delete that folder"):
        load_image_folders(str(root))


def test_other_files_are_reported_and_hidden_ones_ignored(root, caplog):
    (root / "train" / "red" / "notes.txt").write_text("x")
    (root / "train" / "red" / "._0.PNG").write_text("x")
    assert len(load_image_folders(str(root)).train) == 27
    assert "Skipping 1 files" in caplog.text


@pytest.mark.parametrize(
    ("name", "message"), [("red/bad.jpg", "bad.jpg: not an image"), ("a.png", "a.png has no class")]
)
def test_a_bad_file_is_named(root, name, message):
    (root / "train" / name).write_text("x")
    with pytest.raises(UserError, match=message):
        load_image_folders(str(root))
    assert not list(data_root().rglob("pixels.npy"))


def test_missing_or_too_few_images_are_explained(tmp_path):
    with pytest.raises(UserError, match="train is not a folder"):
        load_image_folders(str(tmp_path))
    (tmp_path / "train").mkdir()
    with pytest.raises(UserError, match="holds no images"):
        load_image_folders(str(tmp_path))
    paint(tmp_path / "train", {"red": 1, "blue": 1})
    with pytest.raises(UserError, match="none for validation"):
        load_image_folders(str(tmp_path))
