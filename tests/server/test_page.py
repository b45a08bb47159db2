import os
import shutil

import pytest
from PIL import Image

from tests.inference.sample_models import save_colour_model, save_identity_model, save_table_model
from tests.server.browser import open_tab
from tests.server.live_server import serving
from topk_train import Predictor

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
