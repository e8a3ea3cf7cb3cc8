"""The keys of a `preprocessor_config.json`, with transformers' defaults, which `mm_processor_kwargs` may change."""

from collections.abc import Mapping
from typing import Annotated, Literal, Self

import pydantic
from pydantic import BaseModel, BeforeValidator, Field, PositiveFloat, PositiveInt

from ...model.base.errors import RequestError, brief, explain

_FOR_EACH_CHANNEL = BeforeValidator(lambda value: [value] * 3 if isinstance(value, int | float) else value)
_Means = Annotated[tuple[float, float, float], _FOR_EACH_CHANNEL]
_Deviations = Annotated[tuple[PositiveFloat, PositiveFloat, PositiveFloat], _FOR_EACH_CHANNEL]
_NOT_FOR_IMAGES = ("fps", "num_frames", "min_frames", "max_frames", "do_sample_frames", "use_fast")

Json = Mapping[str, object]


class ProcessorSettings(BaseModel, frozen=True, allow_inf_nan=False):
    do_resize: Literal[True] = True
    do_rescale: bool = True
    do_normalize: bool = True
    rescale_factor: PositiveFloat = 1 / 255
    image_mean: _Means = (0.5, 0.5, 0.5)
    image_std: _Deviations = (0.5, 0.5, 0.5)
    resample: int = Field(default=1, ge=0, le=5)  # as Pillow numbers its filters

    @classmethod
    def own_keys(cls, given: Json) -> Json:
        return {key: value for key, value in given.items() if value is not None}

    @classmethod
    def read(cls, given: Json, name: str) -> Self:
        try:
            return cls.model_validate(cls.own_keys(given))
        except pydantic.ValidationError as error:
            raise RequestError(f"{name} has {explain(error)}") from None

    def changed(self, changes: Json) -> Self:
        own = self.own_keys(changes)
        known = type(self).model_fields
        if others := own.keys() - {*known, *_NOT_FOR_IMAGES}:
            raise RequestError(
                f"mm_processor_kwargs has {brief(min(map(str, others)))}, and this model takes only {', '.join(known)}"
            )
        return self.read({**self.model_dump(), **own}, "mm_processor_kwargs")


class AreaSettings(ProcessorSettings, frozen=True):
    """Qwen's."""

    image_mean: _Means = (0.48145466, 0.4578275, 0.40821073)
    image_std: _Deviations = (0.26862954, 0.26130258, 0.27577711)
    resample: int = Field(default=3, ge=0, le=5)
    min_pixels: int = Field(default=56 * 56, gt=0, le=1 << 26)
    max_pixels: PositiveInt = 28 * 28 * 1280
    patch_size: PositiveInt = 14
    merge_size: PositiveInt = 2

    @classmethod
    def own_keys(cls, given: Json) -> Json:
        """Despite their names, the edges of `size` are areas."""
        own = dict(super().own_keys(given))
        if not isinstance(size := own.get("size"), Mapping):
            return own
        del own["size"]
        names = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}
        return {names.get(key, key): value for key, value in super().own_keys(size).items()} | own

    def changed(self, changes: Json) -> Self:
        """A least area that is asked for takes the most up with it."""
        new = super().changed(changes)
        if "max_pixels" in self.own_keys(changes):
            return new
        return new.model_copy(update={"max_pixels": max(new.max_pixels, new.min_pixels)})


class _Edge(BaseModel, frozen=True):
    longest_edge: PositiveInt


class TileSettings(ProcessorSettings, frozen=True):
    """SmolVLM's and Idefics3's."""

    size: _Edge = _Edge(longest_edge=4 * 364)
    max_image_size: _Edge = _Edge(longest_edge=364)  # a tile's side
    do_image_splitting: bool = True
