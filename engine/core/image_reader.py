"""Reads a prompt's images under a model's settings and an engine's limits. It needs no weights and no device."""

import functools
import itertools
import logging
import math
import os
import weakref
from collections.abc import Callable, Mapping, Sequence

from ...checkpoints.gguf.choice import chosen_projector
from ...checkpoints.vision import tower_kind
from ...model.base.errors import CheckpointError, ContextLengthError, OptionError, RequestError, brief
from ...model.config.vision import QWEN_PIXELS, parse_vision
from ..common.image_options import background_of
from ..device.tower_plan import CPU_MOST_PIXELS, TowerSize
from ..images import placing
from ..images.picture import Picture
from ..images.placing import PromptImages
from ..images.processors import AnyProcessor, make_processor
from ..images.sources import ImageFiles
from ..text.markup import IMAGE_PLACEHOLDERS
from .opened import OpenedModel

log = logging.getLogger("headrace")

MAX_PROMPT_PIXELS = 1 << 30
_MOST_NOTICES = 10


class ImageReader:
    def __init__(
        self,
        opened: OpenedModel,
        most_pixels: int = CPU_MOST_PIXELS,
        check_tower: Callable[[int], None] = lambda patches: None,
    ) -> None:
        """`check_tower` is an engine's, which raises if it can't encode so many patches."""
        self._opened = opened
        self._most_pixels = most_pixels
        self._check_tower = check_tower
        self._pictures: weakref.WeakValueDictionary[bytes, Picture] = weakref.WeakValueDictionary()
        self._noticed: set[tuple[int, int]] = set()

    @functools.cached_property
    def placeholder(self) -> int | None:
        """None for a model that takes no images."""
        checkpoint = self._opened.checkpoint
        kind = tower_kind(checkpoint)
        if kind is None or not self._opened.options.most_images:
            return None
        named = checkpoint.settings.get("image_token_id")
        return named if type(named) is int else self._opened.tokenizer.vocabulary.ids.get(IMAGE_PLACEHOLDERS[kind])

    @functools.cached_property
    def processor(self) -> AnyProcessor:
        return self._stored_processor.changed(self._opened.options.mm_processor_kwargs or {})

    @functools.cached_property
    def _stored_processor(self) -> AnyProcessor:
        """It raises if the model takes no images."""
        opened = self._opened
        if not opened.options.most_images:
            raise RequestError("images are turned off, by language_model_only or limit_mm_per_prompt")
        try:
            vision = opened.vision
        except CheckpointError as error:
            raise RequestError(str(error)) from None
        if vision.processor is None:
            raise RequestError(
                f"{opened.name} lacks preprocessor_config.json, which images need; copy its base model's"
            )
        if self.placeholder is None:
            raise RequestError(f"the tokenizer has no {IMAGE_PLACEHOLDERS[vision.config.kind]}, which images need")
        return make_processor(vision.config, vision.processor, self._most_pixels)

    def tower_size(self) -> TowerSize | None:
        """For the memory plan. A projector that is still on the Hub stays there, and the largest known stands in."""
        checkpoint = self._opened.checkpoint
        kind = tower_kind(checkpoint)
        if kind is None or self.placeholder is None:
            return None
        source = checkpoint.source
        changes = self._opened.options.mm_processor_kwargs or {}
        if source and source.repository_of_projectors and not chosen_projector(source).exists():
            largest = parse_vision("qwen3_5", {"vision_config": {}}, checkpoint.config)
            usual = {"patch_size": largest.patch, "max_pixels": QWEN_PIXELS[1]}
            processor = make_processor(largest, usual, self._most_pixels)
            changes = changes if kind == "qwen3_5" else {}
        else:
            try:
                processor = self._stored_processor
            except RequestError:  # text goes on, and an image is told why it can't
                return None
        try:
            return TowerSize(processor.config, processor.changed(changes).most_patches)
        except RequestError as error:
            raise OptionError(str(error)) from None

    def check(self) -> None:
        self._check_tower(self.processor.most_patches)

    def read(self, sources: Sequence[object], prompt: Mapping[str, object], max_len: int) -> list[Picture]:
        """`prompt` may have settings of its own. It stops as soon as the images alone fill the context."""
        options = self._opened.options
        processor = self.processor
        if len(sources) > options.most_images:
            raise RequestError(f"there are {len(sources)} images, and limit_mm_per_prompt is {options.most_images}")
        if changes := prompt.get("mm_processor_kwargs"):
            if not isinstance(changes, Mapping):
                raise RequestError(f"mm_processor_kwargs must be a mapping, not {brief(changes)}")
            processor = processor.changed(changes)
        self._check_tower(processor.most_patches)
        background = background_of(prompt.get("media_io_kwargs")) or background_of(options.media_io_kwargs)
        files = ImageFiles(options.allowed_local_media_path, options.allowed_media_domains)
        pictures = []
        pixels = 0
        tokens = 0
        for number, source in enumerate(sources, start=1):
            try:
                source = bytes(source) if isinstance(source, bytearray | memoryview) else source
                source = files.read(source) if isinstance(source, str | bytes | os.PathLike) else source
                picture = source if isinstance(source, Picture) else Picture.of(source, processor, background)
            except RequestError as error:
                raise RequestError(f"image {number}: {error}") from None
            pictures.append(self._pictures.setdefault(picture.digest, picture))
            self._notice(picture)
            pixels += math.prod(picture.size)
            tokens += len(self._run_of(picture))
            if pixels > MAX_PROMPT_PIXELS:
                raise RequestError(f"the prompt's images are over the limit of {MAX_PROMPT_PIXELS:,} pixels together")
            if tokens > max_len:
                raise ContextLengthError(
                    f"the images take {tokens} tokens or more; send fewer, or reduce them with mm_processor_kwargs",
                    max_len,
                )
        return pictures

    def place(
        self, tokens: list[int], pictures: Sequence[Picture], is_text: bool, owner: str | None = None
    ) -> tuple[list[int], PromptImages | None]:
        """Ids with no image may have the placeholder by chance, as random ones do, but not twice in a row."""
        placeholder = self.placeholder
        if pictures:
            assert placeholder is not None
            return placing.place(tokens, placeholder, pictures, list(map(self._run_of, pictures)), owner)
        if placeholder in tokens and (is_text or (placeholder, placeholder) in itertools.pairwise(tokens)):
            raise placing.unequal_counts(tokens.count(placeholder), 0)
        return tokens, None

    def _run_of(self, picture: Picture) -> list[int]:
        assert self.placeholder is not None
        encode = functools.partial(self._opened.tokenizer.encode, add_special_tokens=False)
        return picture.processor.tokens(picture.cutting, self.placeholder, encode)

    def _notice(self, picture: Picture) -> None:
        """Once for each size."""
        if not picture.cutting.reduced or picture.size in self._noticed or len(self._noticed) >= _MOST_NOTICES:
            return
        self._noticed.add(picture.size)
        log.info(
            "An image of %d x %d is reduced to %d x %d, by %s; mm_processor_kwargs changes that%s",
            *picture.size,
            *picture.cutting.sizes[-1],
            picture.processor.limit,
            ". No more are reported" if len(self._noticed) == _MOST_NOTICES else "",
        )
