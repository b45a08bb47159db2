"""Turns pictures of any size into square arrays of RGB bytes."""

import base64
import io
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image, ImageOps

from topk_train.data.features import Features
from topk_train.data.featurizers.base import Featurizer
from topk_train.errors import RowError, UserError

# Pillow knows more, but hands some (EPS) to outside programs, and the bytes may come from a server's client.
FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
MAX_PIXELS = 64_000_000
MAX_IMAGE_SIZE = 2048


def _decode_base64(text: str) -> bytes:
    if text.startswith("data:"):
        text = text.partition(",")[2]
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except ValueError:
        raise ValueError("text must be an image file's bytes in base64; paths and URLs are never opened") from None


def _from_array(raw: Any) -> Image.Image:
    array = np.asarray(raw)
    is_image = array.size > 0 and (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4)))
    if not is_image or array.dtype.kind not in "iu" or array.min() < 0 or array.max() > 255:
        raise ValueError(
            "expected a PIL image, an image file's bytes (raw or base64), or a (height, width, 3) array of integers "
            f"in 0..255; got {array.dtype} values of shape {array.shape}"
        )
    return Image.fromarray((array[..., 0] if array.shape[2:] == (1,) else array).astype(np.uint8))


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # Pillow would clip these, not scale them.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError("32-bit pixels have no known range; convert the image to 8 bits")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def square_pixels(raw: Any, size: int) -> np.ndarray:
    """The upright central square of one raw input, as (size, size, 3) bytes. Raises ValueError with the cause."""
    if isinstance(raw, str):
        raw = _decode_base64(raw)
    try:
        if isinstance(raw, bytes | bytearray | memoryview):
            image: Image.Image = Image.open(io.BytesIO(raw), formats=FORMATS)
        else:
            image = raw if isinstance(raw, Image.Image) else _from_array(raw)
        if not 0 < image.width * image.height <= MAX_PIXELS:  # Known from the header, before any decoding.
            raise ValueError(f"an image may have 1 to {MAX_PIXELS:,} pixels, got {image.width} × {image.height}")
        image = _to_rgb(ImageOps.exif_transpose(image))
        return np.asarray(ImageOps.fit(image, (size, size), Image.Resampling.BICUBIC))
    except ValueError:
        raise
    except Image.UnidentifiedImageError:
        raise ValueError(f"not an image in a known format ({', '.join(FORMATS)})") from None
    except Exception as error:  # Pillow's decoders report damage with many types.
        raise ValueError(f"cannot decode the image ({error})") from error


class ImageFeaturizer(Featurizer):
    """Reads arrays, PIL images, and image files' bytes, raw or in base64. A string is never taken for a path."""

    kind = "image"

    def __init__(self, image_size: int) -> None:
        if type(image_size) is not int or not 1 <= image_size <= MAX_IMAGE_SIZE:
            raise UserError(f"image_size must be a whole number in [1, {MAX_IMAGE_SIZE}], got {image_size!r}")
        self.image_size = image_size

    def transform(self, inputs: Any) -> Features:
        pixels = np.empty((len(inputs), self.image_size, self.image_size, 3), np.uint8)
        for row, raw in enumerate(inputs):
            try:
                pixels[row] = square_pixels(raw, self.image_size)
            except ValueError as error:
                raise RowError(row, str(error)) from error
        return Features(dense=pixels)

    def save(self, folder: Path) -> dict[str, Any]:
        return {"image_size": self.image_size}

    @classmethod
    def load(cls, folder: Path, options: dict[str, Any]) -> Self:
        return cls(options["image_size"])


FEATURIZER = ImageFeaturizer
