import hashlib
import http.server
import pickle
import socket
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torchvision.datasets import CIFAR100

from tests.data.cifar_samples import SAMPLES, archive, binary, python2_pickle, python3_pickle, sample
from topk_train.data.sets import cifar_files
from topk_train.data.sets.cifar import CLASS_NAMES, SUPERCLASSES, load_cifar100
from topk_train.errors import UserError


def write_parts(folder, write, suffix="", samples=SAMPLES):
    folder.mkdir(parents=True, exist_ok=True)
    for part, arrays in samples.items():
        (folder / f"{part}{suffix}").write_bytes(write(*arrays))


def assert_holds_the_samples(dataset):
    for part, splits in {"train": [dataset.train, dataset.val], "test": [dataset.test]}.items():
        found = [
            (image.transpose(2, 0, 1).tobytes(), label)
            for split in splits
            for image, label in zip(split.features.dense, split.labels.ids, strict=True)
        ]
        assert sorted(found) == sorted((row.tobytes(), label) for row, label in zip(*SAMPLES[part], strict=True))


@pytest.fixture
def mirror(monkeypatch):
    """A loopback server in place of the official one. Its `body` is what it serves."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(server.body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.body = archive()
        server.handle_error = lambda *_: None  # The check that the host answers hangs up early.
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(CIFAR100, "url", f"http://127.0.0.1:{server.server_port}/cifar-100-python.tar.gz")
        monkeypatch.setattr(CIFAR100, "tgz_md5", hashlib.md5(server.body).hexdigest())
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.filterwarnings("ignore")
def test_the_handwritten_pickle_is_a_real_one():
    loaded = pickle.loads(python2_pickle(*SAMPLES["test"]), encoding="latin1")
    assert np.array_equal(loaded["data"], SAMPLES["test"][0])
    assert loaded["fine_labels"] == SAMPLES["test"][1].tolist()


@pytest.mark.parametrize("folder", [".", "cifar-100-python"])
def test_reads_the_python_version(tmp_path, folder):
    write_parts(tmp_path / folder, python2_pickle)
    dataset = load_cifar100(str(tmp_path), download=False)
    assert_holds_the_samples(dataset)
    assert (len(dataset.train), len(dataset.val), dataset.num_labels) == (190, 10, 100)
    assert [dataset.label_names[label] for label in (0, 46, 47, 99)] == ["apple", "man", "maple_tree", "worm"]


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("order", "CF")
def test_reads_files_that_python_3_saved_again(tmp_path, protocol, order):
    write_parts(tmp_path, lambda planes, labels: python3_pickle(np.array(planes, order=order), labels, protocol))
    assert_holds_the_samples(load_cifar100(str(tmp_path), download=False))


def test_binary_and_packed_versions_give_the_same_dataset(tmp_path):
    write_parts(tmp_path / "a" / "cifar-100-binary", binary, ".bin")
    (tmp_path / "b").mkdir()
    (tmp_path / "b" / "cifar-100-binary.tar.gz").write_bytes(archive(binary, "cifar-100-binary/{}.bin"))
    (tmp_path / "cifar-100-python.tar.gz").write_bytes(archive())
    datasets = [load_cifar100(str(tmp_path / name), download=False) for name in "ab."]
    assert_holds_the_samples(datasets[0])
    assert len({dataset.fingerprint for dataset in datasets}) == 1


def test_code_in_a_pickle_never_runs(tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    write_parts(tmp_path, lambda *_: pickle.dumps({"data": Payload(), "fine_labels": [0]}))
    with pytest.raises(UserError, match="train is damaged"):
        load_cifar100(str(tmp_path), download=False)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("write", "suffix"),
    [
        (lambda planes, labels: python2_pickle(planes, labels)[:-5000], ""),
        (lambda planes, labels: python2_pickle(planes, labels + 1), ""),
        (lambda planes, labels: python2_pickle(planes[1:], labels), ""),
        (lambda planes, labels: b"<html>", ""),
        (lambda planes, labels: binary(planes, labels)[:-1], ".bin"),
        (lambda planes, labels: b"", ".bin"),
    ],
)
def test_damaged_files_are_named(tmp_path, write, suffix):
    write_parts(tmp_path, write, suffix)
    with pytest.raises(UserError, match=f"train{suffix} is damaged"):
        load_cifar100(str(tmp_path), download=False)


def test_a_cut_archive_is_named(tmp_path):
    (tmp_path / "cifar-100-python.tar.gz").write_bytes(archive()[:100_000])
    with pytest.raises(UserError, match="tar.gz is damaged or incomplete"):
        load_cifar100(str(tmp_path), download=False)


def test_downloads_once(mirror):
    assert_holds_the_samples(load_cifar100())
    mirror.body = b""
    assert_holds_the_samples(load_cifar100())


def test_a_bad_download_leaves_nothing_behind(mirror, tmp_path):
    mirror.body = mirror.body[:-1]
    with pytest.raises(UserError, match="cannot download"):
        load_cifar100(str(tmp_path))
    assert not list(tmp_path.rglob("*.gz"))


def test_a_silent_host_gives_advice(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(CIFAR100, "url", f"http://127.0.0.1:{silent.getsockname()[1]}/cifar.tar.gz")
        monkeypatch.setattr(cifar_files, "CONNECT_SECONDS", 0.05)
        with pytest.raises(UserError, match=f"timed out.*Put http.*into {tmp_path}"):
            load_cifar100(str(tmp_path))


def test_noise_stays_in_the_superclass_and_out_of_the_test_set(tmp_path):
    write_parts(tmp_path, binary, ".bin", {"train": sample(2000, 0), "test": sample(100, 1)})
    load = partial(load_cifar100, str(tmp_path), download=False, val_fraction=0.5)
    clean, noisy = load(), load(label_noise=0.4)
    group = np.array([next(i for i, names in enumerate(SUPERCLASSES) if n in names.split()) for n in CLASS_NAMES])
    for before, after in [(clean.train, noisy.train), (clean.val, noisy.val)]:
        assert (before.labels.ids != after.labels.ids).mean() == pytest.approx(0.4, abs=0.05)
        assert np.array_equal(group[before.labels.ids], group[after.labels.ids])
        assert np.array_equal(before.features.dense, after.features.dense)
    assert np.array_equal(clean.test.labels.ids, noisy.test.labels.ids)
    assert noisy.fingerprint == load(label_noise=0.4).fingerprint
    assert len({clean.fingerprint, noisy.fingerprint, load(label_noise=0.4, seed=1).fingerprint}) == 3


def test_noise_needs_the_real_classes(tmp_path):
    (tmp_path / "train" / "apple").mkdir(parents=True)
    for name in "ab":
        Image.new("RGB", (32, 32)).save(tmp_path / "train" / "apple" / f"{name}.png")
    assert load_cifar100(str(tmp_path), download=False).label_names == ["apple"]
    with pytest.raises(UserError, match="exactly the 100 classes"):
        load_cifar100(str(tmp_path), download=False, label_noise=0.1)


@pytest.mark.parametrize("options", [{"label_noise": 1.5}, {"val_fraction": 0}, {"max_rows": 0}, {}])
def test_bad_options_are_named(tmp_path, options):
    with pytest.raises(UserError, match=f"data.{next(iter(options), 'download')}"):
        load_cifar100(str(tmp_path), download=False, **options)


def test_class_names_are_the_real_ones(real_data):
    assert sorted(path.stem for path in (real_data / "cifar100").glob("*.webp")) == CLASS_NAMES
