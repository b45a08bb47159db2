"""A saved second stage must keep its answers, which rest on its hashes and on the meaning of each column of evidence.

`python -m tests.inference.test_released_second_stage` writes the sample. Never replace one that has been released.
"""

import json
from pathlib import Path

import pytest

from tests.inference.sample_models import SAMPLES
from topk_train import Predictor, TrainConfig, fit
from topk_train.data.files import load_files

SAMPLE = Path(__file__).with_name("released") / "v2-second-stage"


def write_sample():
    dataset = load_files(SAMPLES / "kitchen.jsonl", cache=False, word_pieces=False)
    model = fit(TrainConfig.from_options({"k": 3, "model.dim": 8, "rerank": "always"}), dataset)
    model.save(SAMPLE / "model")
    texts = (SAMPLES / "queries.txt").read_text().splitlines()
    answers = {text: model.predict([text], probabilities=True)[0].to_json() for text in texts}
    (SAMPLE / "answers.json").write_text(json.dumps(answers, indent=1) + "\n")


def test_a_released_second_stage_gives_its_old_answers():
    predictor = Predictor.load(SAMPLE / "model")
    assert predictor.model.second_stage.description == "neighbours, centroids, cues, names, companions"
    for text, expected in json.loads((SAMPLE / "answers.json").read_text()).items():
        found = predictor.predict([text], probabilities=True)[0]
        assert found.labels == expected["labels"]
        assert found.scores == pytest.approx(expected["scores"], abs=1e-4)
        assert found.probabilities == pytest.approx(expected["probabilities"], abs=1e-4)


if __name__ == "__main__":
    write_sample()
