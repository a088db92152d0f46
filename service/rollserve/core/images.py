"""Opens an image's file as transformers would, within the limits."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import ExifTags, Image, ImageOps

from rollserve.core import limits
from rollserve.errors import BadRequestError

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_SIDEWAYS = (5, 6, 7, 8)


def image_size(data: bytes) -> tuple[int, int]:
    """Its width and height once it is upright."""
    with _opened(data) as image:
        sideways = image.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS
        return (image.height, image.width) if sideways else image.size


def decode_image(data: bytes) -> Image.Image:
    with _opened(data) as image:
        # Each model's processor has its own way with transparency.
        return ImageOps.exif_transpose(image).convert(
            "RGBA" if image.has_transparency_data else "RGB"
        )


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            if image.width * image.height > limits.IMAGE_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise BadRequestError(f"an image has over {limits.IMAGE_PIXELS} pixels") from None
    except Exception:  # Each decoder has errors of its own.
        raise BadRequestError(f"an image is damaged, or none of {', '.join(_FORMATS)}") from None
