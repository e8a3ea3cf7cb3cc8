"""The parts of a conversation that are images, in each of the ways that clients and data sets spell them."""

from collections.abc import Iterator, Mapping

from ...model.base.errors import RequestError

# vLLM's and OpenAI's, and then transformers'.
TYPES = "image_url", "image_pil", "input_image", "image"
_KEYS = "image_url", "image_pil", "image", "url", "path"
# Of Qwen's own helper, which resizes an image before the processor sees it.
_SIZES = "min_pixels", "max_pixels", "resized_height", "resized_width"


def is_image(part: object) -> bool:
    """A data set gives every part all of the keys, with nulls."""
    if not isinstance(part, Mapping):
        return False
    if part.get("type") is not None:
        return part["type"] in TYPES
    return any(part.get(key) is not None for key in _KEYS[:3])


def source_of(part: Mapping[str, object]) -> object:
    """None if the part only marks the place of an image that comes beside the conversation."""
    if part.get("file_id"):
        raise RequestError("an image's file_id is not implemented, as nothing is stored; send it as a data: URL")
    for key in (key for key in _SIZES if part.get(key) is not None):
        raise RequestError(f"{key} in an image's part is not implemented; resize the image, or use mm_processor_kwargs")
    source = next((part[key] for key in _KEYS if part.get(key) is not None), None)
    if isinstance(source, Mapping):  # OpenAI's has a URL, and a data set's has bytes
        return source.get("url") or source.get("bytes") or source
    return source


def images_in(messages: object) -> Iterator[Mapping[str, object]]:
    """Of a conversation that may not have been checked yet, or the items of /v1/responses.

    An item of a tool's result may have a key such as `image` by chance, so there only the `type` counts.
    """
    for message in messages if isinstance(messages, list | tuple) else ():
        for key in ("content", "value", "output") if isinstance(message, Mapping) else ():
            if isinstance(parts := message.get(key), list | tuple):
                is_data = message.get("role", "tool") not in ("user", "system", "developer", "assistant")
                yield from (part for part in filter(is_image, parts) if part.get("type") or not is_data)
