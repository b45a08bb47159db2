import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image

from tests.inference.sample_models import save_colour_model, save_identity_model, save_table_model
from tests.server.browser import open_tab
from tests.server.live_server import running, serving
from tests.server.test_options import history_model, with_vocabulary
from topk_train import Predictor
from topk_train.server.http_server import HttpServer, Settings
from topk_train.server.schema import Limits

SHOWN_LABELS = "[...document.querySelectorAll('tbody td:nth-child(2)')].map((cell) => cell.innerText)"


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    chromium = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if chromium is None or os.name != "posix":
        pytest.skip("the page's tests need Chromium on PATH, and a POSIX system")
    with open_tab(chromium, tmp_path_factory.mktemp("profile")) as tab:
        yield tab


def test_typing_a_query_shows_the_top_k(tab, kitchen, tmp_path):
    with serving(kitchen) as client:
        tab.send("Page.navigate", url=str(client.base_url))
        tab.wait_for_text("10 labels")
        tab.type_and_enter("#query", "Why does my tea taste bitter?")
        tab.wait_for_text("Answered")
        tab.screenshot(tmp_path / "page.png")
        assert tab.value(SHOWN_LABELS) == kitchen.predict(["Why does my tea taste bitter?"])[0].labels
    tab.type_and_enter("#query", "tea")
    tab.wait_for_text("cannot be reached")


def test_a_key_is_asked_for_and_labels_stay_text(tab, tmp_path):
    names = ["<img src=x onerror=alert(1)>", "<b>bold</b>", "c", "d"]
    predictor = Predictor.load(save_identity_model(tmp_path / "model", label_names=names))
    with serving(predictor, api_key="s3cret") as client:
        tab.send("Page.navigate", url=str(client.base_url))
        tab.wait_for_text("needs its API key")
        tab.type_and_enter("#key", "s3cret")
        tab.wait_for_text("expected 4 numbers")
        tab.type_and_enter("#query", "4, 3 2 1")
        tab.wait_for_text("Answered")
        assert tab.value(SHOWN_LABELS) == names[:3]


def test_names_reasons_subsets_and_the_threshold_are_shown_and_follow_a_swap(tab, kitchen, tmp_path):
    named = with_vocabulary(kitchen)
    server = HttpServer(kitchen, Settings(Limits()))
    with running(server) as client:
        tab.send("Page.navigate", url=str(client.base_url))
        tab.wait_for_text(f"Model {kitchen.model.identity}")
        server.service.use(named)
        tab.value("document.querySelector('#explain').click()")
        tab.type_and_enter("#query", "bitter green tea")
        tab.wait_for_text("Answered")
        tab.screenshot(tmp_path / "page.png")
        (found,) = named.predict(["bitter green tea"], explain=True)
        assert [cell.splitlines()[0] for cell in tab.value(SHOWN_LABELS)] == [f"<b>{x}</b> {x}" for x in found.labels]
        tab.wait_for_text(f"Words: {found.reasons[0]['words'][0]['word']} (")
        tab.wait_for_text(f"Model {named.model.identity}")

        tab.value("document.querySelector('#subset').value = 'last two'; document.querySelector('#explain').click()")
        tab.type_and_enter("#threshold", "1")
        tab.wait_for_text("No label is likely enough")
        tab.type_and_enter("#threshold", "0")
        tab.wait_for_text("Probability")
        assert {cell.split()[-1] for cell in tab.value(SHOWN_LABELS)} == set(named.names_of(np.array([8, 9])))

        reasons = {"name_match": {"name": "<i>", "share": 0.5}, "similar_rows": [{"id": "r7", "similarity": 0.25}]}
        tab.value(f"show({json.dumps({'labels': ['a'], 'scores': [1], 'reasons': [reasons]})})")
        assert tab.value(SHOWN_LABELS) == ["a\nName: 50% of “<i>” is in the text\nSimilar training rows: r7 (0.25)"]


def test_a_history_is_one_item_a_line(tab, tmp_path):
    with serving(history_model(tmp_path / "model")) as client:
        tab.send("Page.navigate", url=str(client.base_url))
        tab.wait_for_text("oldest first")
        tab.type_and_enter("#query", "red pen\nink\n")
        tab.wait_for_text("Answered")
        assert tab.value(SHOWN_LABELS) == ["7"]
        tab.value("document.querySelector('#repeats').value = 'true'; document.querySelector('button').click()")
        tab.wait_for_text("\tink\t")
        assert tab.value(SHOWN_LABELS) == ["ink", "red pen", "7"]


def test_a_table_gets_a_field_for_each_column(tab, tmp_path):
    predictor = Predictor.load(save_table_model(tmp_path / "model"))
    with serving(predictor) as client:
        tab.send("Page.navigate", url=str(client.base_url))
        tab.wait_for_text("price (number)")
        tab.value("document.querySelector('[data-column=note]').value = 'tea 3'")
        tab.type_and_enter("[data-column=price]", "2.5")
        tab.wait_for_text("Answered")
        assert tab.value(SHOWN_LABELS) == predictor.predict([{"note": "tea 3", "shop": None, "price": 2.5}])[0].labels


def test_an_image_is_uploaded_and_a_path_is_never_opened(tab, tmp_path):
    path = tmp_path / "picture.png"
    Image.new("RGB", (50, 40), "blue").save(path)
    with serving(Predictor.load(save_colour_model(tmp_path / "model"))) as client:
        tab.send("Page.navigate", url=str(client.base_url))
        tab.wait_for_text("3 labels")
        tab.choose_file("#image", path)
        tab.value("document.querySelector('button').click()")
        tab.wait_for_text("Answered")
        assert tab.value(SHOWN_LABELS) == ["blue"]
        assert client.post("/v1/predict", json={"inputs": [str(path)]}).status_code == 422
