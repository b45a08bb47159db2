import json

import pytest

from tests.models.encoders.test_hf_encoders import bert  # noqa: F401
from tests.runs import run
from topk_train import Predictor


@pytest.mark.parametrize("model", ["hf_frozen", "hf_finetuned"])
def test_init_from_keeps_the_pretrained_featuriser_and_adds_a_label(model, bert, tmp_path):  # noqa: F811
    def train(name, words, *overrides):
        rows = ({"text": f"{word} {'and ' * count}", "labels": [word]} for word in words for count in range(10))
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        data = ["data=files", f"data.train='{tmp_path}/{name}.jsonl'", "k=1", "loss=lk", "trainer.max_epochs=2"]
        run(tmp_path / name, *data, *overrides, save_model=True)

    train("old", ["green", "tea"], f"model={model}", f"model.name='{bert}'", "model.max_length=12")
    train("new", ["green", "tea", "ink"], f"init_from='{tmp_path}/old/model'")
    assert Predictor.load(tmp_path / "new" / "model").predict(["ink and and"], k=1)[0].labels == ["ink"]
