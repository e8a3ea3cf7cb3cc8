"""Reads vLLM's mappings of settings by kind of media. Only their entries for images count."""

from typing import Annotated

import pydantic
from pydantic import BaseModel, Field, NonNegativeInt

from ...model.base.errors import RequestError, explain

USUAL_MOST_IMAGES = 999

_Level = Annotated[int, Field(ge=0, le=255)]


class _Counted(BaseModel):
    count: NonNegativeInt = USUAL_MOST_IMAGES  # vLLM's width and height beside it only size its own trial run


class _Limits(BaseModel):
    image: NonNegativeInt | _Counted = USUAL_MOST_IMAGES


class _Decoding(BaseModel, extra="forbid"):
    rgba_background_color: tuple[_Level, _Level, _Level] | None = None


class _MediaIo(BaseModel):
    image: _Decoding = _Decoding()


def most_images(limit_mm_per_prompt: object) -> int:
    try:
        image = _Limits.model_validate(limit_mm_per_prompt or {}).image
    except pydantic.ValidationError:
        raise RequestError('limit_mm_per_prompt is a mapping such as {"image": 4}') from None
    return image if isinstance(image, int) else image.count


def background_of(media_io_kwargs: object) -> tuple[int, int, int] | None:
    """What shows through a transparent image."""
    try:
        return _MediaIo.model_validate(media_io_kwargs or {}).image.rgba_background_color
    except pydantic.ValidationError as error:
        raise RequestError(f"media_io_kwargs has {explain(error)}") from None
