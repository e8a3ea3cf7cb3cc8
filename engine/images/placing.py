"""Where a prompt's images lie among its tokens, and the positions that they give those."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...model.base.errors import RequestError
from .picture import Picture


class PlacedImage(NamedTuple):
    picture: Picture
    at: np.ndarray  # the tokens that its rows replace, in order

    @property
    def end(self) -> int:
        return int(self.at[-1]) + 1


class PromptImages(NamedTuple):
    images: Sequence[PlacedImage]
    owner: str | None  # the request's `cache_salt`. Only those with the same one share what the tower has made
    # With three-axis positions, a token at index n has n + shift on every axis, plus any offsets.
    shift: int = 0
    offsets: np.ndarray | None = None  # int32 [3, tokens up to the last image's end]

    @property
    def end(self) -> int:
        return self.images[-1].end

    @property
    def marks(self) -> dict[int, bytes]:
        return {int(image.at[0]): image.picture.digest for image in self.images}


def place(
    tokens: list[int], placeholder: int, pictures: Sequence[Picture], runs: Sequence[list[int]], owner: str | None
) -> tuple[list[int], PromptImages]:
    """Replaces each placeholder by its picture's run of tokens. A run that is there already stays."""
    expanded: list[int] = []
    images = []
    done = 0
    for picture, run in zip(pictures, runs, strict=True):
        try:
            found = tokens.index(placeholder, done)
        except ValueError:
            break
        start = found - run.index(placeholder)
        is_there = start >= done and tokens[start : start + len(run)] == run
        expanded += tokens[done : start if is_there else found]
        images.append(PlacedImage(picture, len(expanded) + np.flatnonzero(np.array(run) == placeholder)))
        expanded += run
        done = start + len(run) if is_there else found + 1
    if (count := len(images) + tokens[done:].count(placeholder)) != len(pictures):
        raise unequal_counts(count, len(pictures))
    placed = PromptImages(images, owner)
    return expanded + tokens[done:], _on_three_axes(placed) if pictures[0].processor.config.position_axes else placed


def unequal_counts(placeholders: int, images: int) -> RequestError:
    return RequestError(
        f"the prompt has {placeholders} image placeholder{'s' * (placeholders != 1)} and {images} "
        f"image{'s' * (images != 1)}; give each image one placeholder, or use a conversation with image parts"
    )


def _on_three_axes(placed: PromptImages) -> PromptImages:
    """An image's tokens count from its start by their rows and columns. The text after it goes on from the larger."""
    positions = np.empty((3, placed.end), np.int32)
    done = 0
    position = 0
    for image in placed.images:
        start = int(image.at[0])
        positions[:, done:start] = position + np.arange(start - done)
        position += start - done
        cutting = image.picture.cutting
        positions[:, image.at] = position + np.indices((1, cutting.rows, cutting.columns)).reshape(3, -1)
        position += max(cutting.rows, cutting.columns)
        done = image.end
    shift = position - done
    return placed._replace(shift=shift, offsets=positions - (np.arange(done, dtype=np.int32) + shift))
