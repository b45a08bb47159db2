import base64
import io

import numpy as np
import pytest
from PIL import Image

from topk_train.data.featurizers import image
from topk_train.data.featurizers.base import load_featurizer, save_featurizer
from topk_train.data.featurizers.image import ImageFeaturizer
from topk_train.errors import UserError

PIXELS = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)


def encoded(picture, kind="PNG", **options):
    buffer = io.BytesIO()
    picture.save(buffer, kind, **options)
    return buffer.getvalue()


PNG = encoded(Image.fromarray(PIXELS))


def read(raw):
    return ImageFeaturizer(8).transform([raw]).dense[0]


def test_every_form_of_input_gives_the_same_pixels(tmp_path):
    featurizer = load_featurizer(tmp_path, save_featurizer(ImageFeaturizer(8), tmp_path))
    text = base64.encodebytes(PNG).decode()
    forms = [PIXELS, PIXELS.tolist(), Image.fromarray(PIXELS), PNG, text, f"data:image/png;base64,{text}"]
    assert np.array_equal(featurizer.transform(forms).dense, [PIXELS] * len(forms))
    assert featurizer.transform([]).dense.shape == (0, 8, 8, 3)


def test_a_wide_image_gives_its_central_square():
    assert np.array_equal(read(np.pad(PIXELS, [(0, 0), (3, 3), (0, 0)])), PIXELS)


def test_a_photo_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 3  # Upside down.
    assert np.array_equal(read(encoded(Image.fromarray(PIXELS), exif=exif)), PIXELS[::-1, ::-1])


@pytest.mark.parametrize(
    ("picture", "level"),
    [(Image.new("L", (3, 5), 7), 7), (Image.new("RGBA", (8, 8)), 255), (Image.new("I;16", (8, 8), 0x8000), 128)],
)
def test_grey_transparent_and_deep_images_become_rgb(picture, level):
    assert (read(encoded(picture)) == level).all()


def test_a_path_is_never_opened(tmp_path):
    path = tmp_path / "picture.png"
    path.write_bytes(PNG)
    for raw in (str(path), path):
        with pytest.raises(UserError, match="row 0"):
            read(raw)


@pytest.mark.parametrize(
    "raw",
    [None, 3, "", "é", {}, [], [[1], [1, 2]], [[256]], [[-1]], PIXELS / 255, PIXELS.T, PNG[:60], b"%!PS-Adobe-3.0"],
    ids=range(13),
)
def test_a_bad_input_names_its_row(raw):
    with pytest.raises(UserError, match="row 1"):
        ImageFeaturizer(8).transform([PIXELS, raw])


def test_a_huge_image_is_refused_from_its_header(monkeypatch):
    monkeypatch.setattr(image, "MAX_PIXELS", 63)
    with pytest.raises(UserError, match="got 8 × 8"):
        read(PNG[:60])
