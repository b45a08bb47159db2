import gzip
import hashlib
import io
import json
import socket
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from tests.data.written import named_labels
from topk_train.data.files import ModelStart
from topk_train.data.sets import wordnet, wordnet_files
from topk_train.data.sets.wordnet import load_wordnet
from topk_train.errors import UserError

INSTALLED = wordnet_files.SYSTEM_FOLDER
DATABASE = dict.fromkeys(wordnet_files.FILES, "  1 licence\n") | {
    "index.noun": "drink n 1 0 1 0 01\ntea n 2 0 2 0 03 02\ngreen_tea n 1 0 1 0 04\n",
    "data.noun": (
        "01 13 n 01 drink 0 001 ~ 02 n 0000 | a liquid  \n"
        "02 13 n 01 tea 0 003 @ 01 n 0000 + 02 n 0101 = 01 s 0000 | a brew  \n"
        "03 13 n 01 tea 1 000 | a meal  \n"
        "04 13 n 02 Green_tea 0 sencha 0 001 @i 02 n 0000 | unfermented leaf  \n"
    ),
    "index.adj": "hot a 1 0 1 0 01\n",
    "data.adj": "01 00 s 01 hot(p) 0 001 @ 01 n 0000 | very warm  \n",
}


@pytest.fixture(autouse=True)
def no_wordnet_but_ours(tmp_path, monkeypatch):
    """No system copy, and a download address on loopback that refuses connections."""
    monkeypatch.setattr(wordnet_files, "SYSTEM_FOLDER", tmp_path / "absent")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setattr(wordnet_files, "URL", f"http://127.0.0.1:{closed.getsockname()[1]}/wordnet.tar.gz")
        yield


@pytest.fixture
def archive(tmp_path, monkeypatch):
    """The small database, served on loopback."""
    path = tmp_path / "wordnet.tar.gz"
    with tarfile.open(path, "w:gz") as tar:
        for name, content in DATABASE.items():
            member = tarfile.TarInfo(f"dict/{name}")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content.encode()))
    monkeypatch.setattr(wordnet_files, "SHA256", hashlib.sha256(path.read_bytes()).hexdigest())
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        monkeypatch.setattr(wordnet_files, "URL", f"http://127.0.0.1:{server.server_port}/{path.name}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield path
        server.shutdown()


def rows(dataset):
    splits = (dataset.train, dataset.val, dataset.test)
    return {
        text: labels for split in splits for text, labels in zip(split.texts, named_labels(dataset, split), strict=True)
    }


def test_one_download_serves_both_tasks(archive):
    assert rows(load_wordnet()) == {
        "drink: a liquid": ["tea.n.02"],
        "tea: a brew": ["drink.n.01", "hot.a.01"],
        "Green tea, sencha: unfermented leaf": ["tea.n.02"],
        "hot: very warm": ["drink.n.01"],
    }
    archive.unlink()
    dataset = load_wordnet("hypernym", use_label_texts=True)
    assert rows(dataset)["tea: a brew"] == ["drink.n.01"]
    assert list(dataset.label_texts) == ["drink: a liquid", "tea: a brew"]
    continued = load_wordnet(start=ModelStart(dataset.featurizer, dataset.label_names))
    assert continued.label_names == ["drink.n.01", "tea.n.02", "hot.a.01"]


def test_a_download_with_another_checksum_is_refused(archive):
    archive.write_bytes(b"<html>Sign in to this network</html>")
    with pytest.raises(UserError, match="does not have the checksum"):
        load_wordnet()


def test_mistakes_get_messages(tmp_path):
    with pytest.raises(UserError, match="the download failed.*apt-get install wordnet-base.*data.root"):
        load_wordnet()
    with pytest.raises(UserError, match="does not hold WordNet's files"):
        load_wordnet(root=str(tmp_path))
    with pytest.raises(UserError, match="use_label_texts needs task=hypernym"):
        load_wordnet(use_label_texts=True)
    for name, content in DATABASE.items():
        (tmp_path / name).write_text(content[:60])
    with pytest.raises(UserError, match="are damaged"):
        load_wordnet(root=str(tmp_path))


def test_the_installed_database_gives_both_reference_sets(real_data, monkeypatch):
    if not INSTALLED.is_dir():
        pytest.skip("wordnet-base is not installed")
    synsets = wordnet_files.read_synsets(INSTALLED)
    monkeypatch.setattr(wordnet, "read_synsets", lambda folder: synsets)

    def lines(name):
        return gzip.decompress((real_data / f"wordnet-{task}" / name).read_bytes()).decode().splitlines()

    for task in ("hypernym", "related"):
        dataset = load_wordnet(task, str(INSTALLED), use_label_texts=task == "hypernym", cache=False)
        assert dataset.label_names == lines("labels.txt.gz")
        assert task == "related" or list(dataset.label_texts) == lines("label_texts.txt.gz")
        for name, splits in (("train", [dataset.train, dataset.val]), ("test", [dataset.test])):
            ours = [row for split in splits for row in zip(split.texts, named_labels(dataset, split), strict=True)]
            theirs = [(row["text"], row["labels"]) for row in map(json.loads, lines(f"{name}.jsonl.gz"))]
            assert sorted(ours) == sorted(theirs)
