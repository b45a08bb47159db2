"""Every release must open the models of the releases before it, and answer as they did.

`python -m tests.inference.test_released_formats` writes the sample for the current format version. Run it when that
version goes up, and never replace the sample of a version that has been released.
"""

import json
import tempfile
from pathlib import Path

import pytest

from tests.inference.sample_models import SAMPLES
from topk_train import Predictor, TrainConfig, fit
from topk_train.data.files import load_files
from topk_train.inference.manifest import FORMAT_VERSION

RELEASED = Path(__file__).with_name("released")


def write_sample():
    folder = RELEASED / f"v{FORMAT_VERSION}"
    names = {f"spare {number}": f"{('tea', 'oven', 'knife')[number % 3]} {number}" for number in range(250)}
    with tempfile.NamedTemporaryFile("w", suffix=".tsv") as label_texts:
        print(
            *(f"{name}\t{text}" for name, text in {"tea": "tea", **names}.items()),
            sep="\n",
            file=label_texts,
            flush=True,
        )
        data = load_files(SAMPLES / "kitchen.jsonl", label_texts=label_texts.name, word_pairs=True, cache=False)
    options = {"k": 3, "model.dim": 8, "callbacks.retrieval.kind": "ivfpq"}
    fit(TrainConfig.from_options(options), data).save(folder / "model")
    texts = [*(SAMPLES / "queries.txt").read_text().splitlines(), "qqqq", "Ôven temperatre"]
    predictions = Predictor.load(folder / "model").predict(texts, probabilities=True)
    answers = {text: prediction.to_json() for text, prediction in zip(texts, predictions, strict=True)}
    (folder / "answers.json").write_text(json.dumps(answers, indent=1) + "\n")


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_released_model_gives_its_old_answers(version):
    predictor = Predictor.load(RELEASED / f"v{version}" / "model")
    answers = json.loads((RELEASED / f"v{version}" / "answers.json").read_text())
    assert "FAISS" in predictor.model.index.description
    for found, expected in zip(predictor.predict(list(answers), probabilities=True), answers.values(), strict=True):
        assert found.labels == expected["labels"] and found.blind == expected.get("blind", False)
        assert found.scores == pytest.approx(expected["scores"], abs=1e-5)
        assert found.probabilities == pytest.approx(expected["probabilities"], abs=1e-5)


if __name__ == "__main__":
    write_sample()
