"""Images as a trainer holds them, as URLs."""

import base64
import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rollserve.errors import BadRequestError


def as_url(image: Any) -> str:
    """Of a URL, a file's bytes, its `Path`, or a PIL image."""
    if isinstance(image, str):
        return image
    if hasattr(image, "getexif"):
        mode = "RGBA" if image.has_transparency_data else "RGB"
        image.convert(mode).save(file := io.BytesIO(), "PNG", compress_level=1)
        image = file.getvalue()
    elif isinstance(image, os.PathLike):
        try:
            image = Path(image).read_bytes()
        except OSError as error:
            raise BadRequestError(f"cannot read {image}: {error.strerror}") from None
    if not isinstance(image, bytes):
        raise BadRequestError(f"a {type(image).__name__} is no URL, path, bytes or PIL image")
    return f"data:image/*;base64,{base64.b64encode(image).decode()}"


def with_urls(message: Any) -> Any:
    """transformers' image parts become OpenAI's."""
    if not (isinstance(message, Mapping) and isinstance(message.get("content"), list)):
        return message
    return {**message, "content": list(map(_part, message["content"]))}


def _part(part: Any) -> Any:
    match part:
        case {"type": "image", "image": image} | {"type": "image", "url": image}:
            return {"type": "image_url", "image_url": {"url": as_url(image)}}
    return part
