"""The text that a quantiser learns from and is judged on: a user's file, or what the model itself writes."""

import logging
from collections.abc import Iterator

import numpy as np

from ...model.base.errors import BatchError, NotEnoughMemoryError, RequestError
from ..common.request_options import SamplingParams
from ..core.opened import OpenedModel
from ..inputs.reader import Reader
from ..inputs.streams import Lines, open_bytes
from ..inputs.table import Reading, fold
from ..llm import LLM

log = logging.getLogger("headrace")

_FIELDS = ("text", "prompt", "messages")
_CHARACTERS_AT_ONCE = 1 << 16


def read_sequences(opened: OpenedModel, path: str, count: int, length: int, least: int) -> np.ndarray:
    """The start of a file as `least` to `count` sequences: int32 [sequences, length]."""
    start = _start(opened)
    own = length - len(start)
    tokens = list[int]()
    for text in _texts(opened, path):
        tokens += opened.tokenizer.encode(text, add_special_tokens=False)
        if len(tokens) >= count * own:
            break
    if (found := min(len(tokens) // own, count)) < least:
        raise RequestError(
            f"{path} has {len(tokens):,} tokens, and needs {least * own:,}; add text, or lower sequence_length"
        )
    if max(tokens) >= opened.vocab_size:
        raise RequestError(f"{path} has the token {max(tokens)}, which this model lacks; remove it")
    return np.array([start + tokens[i * own : (i + 1) * own] for i in range(found)], np.int32)


def _start(opened: OpenedModel) -> list[int]:
    """The token that the tokenizer begins a text with, if it has one."""
    return [token for token in opened.tokenizer.encode("a")[:1] if token == opened.tokenizer.bos_token_id]


def _texts(opened: OpenedModel, path: str) -> Iterator[str]:
    reader = Reader(path, None, None, Reading([[field] for field in _FIELDS]))
    if reader.format is None:
        yield from _plain_text(path)
        return
    for record in reader.records():
        fields = {fold(key): value for key, value in record.fields.items()}
        value = next((fields[name] for name in _FIELDS if fields.get(name) is not None), None)
        if record.error or not isinstance(value, str | list):
            raise BatchError(f"line {record.line} of {path}: {record.error or 'it has no text, prompt or messages'}")
        if isinstance(value, list):
            yield opened.tokenizer.chat_template.render(value, add_generation_prompt=False)
        else:
            yield f"{value}\n\n"


def _plain_text(path: str) -> Iterator[str]:
    with open_bytes(path) as (stream, head):
        lines = Lines(stream, head, None)
        held = ""
        for number, text in lines:
            if fault := lines.fault(text):
                raise BatchError(f"line {number} of {path}: {fault}")
            if len(held := held + text) > _CHARACTERS_AT_ONCE:
                yield held
                held = ""
        yield held


def write_sequences(opened: OpenedModel, count: int, length: int, seed: int) -> np.ndarray:
    """Each begins with a random token, which sends the model off on another subject."""
    options = opened.options.clone(max_model_len=length, enable_prefix_caching=False).settings()
    try:
        llm = LLM(opened.name, **options)
    except NotEnoughMemoryError:
        log.info("The model doesn't fit in 16 bits, so it writes its text in int4")
        llm = LLM(opened.name, **options, quantization="int4")
    tokenizer = opened.tokenizer
    words = sorted(token for token in tokenizer.known_ids - tokenizer.special_ids if token < opened.vocab_size)
    start = _start(opened)
    prompts = [[*start, word] for word in np.random.default_rng(seed).choice(words, count).tolist()]
    settings = SamplingParams(min_p=0.02, ignore_eos=True, detokenize=False)
    with llm:
        results = llm.generate(prompts, [settings.clone(seed=seed * count + i) for i in range(count)])
    for result in results:
        if result.outputs[0].finish_reason == "error":
            raise RequestError(f"the model could not write its calibration text: {result.outputs[0].stop_reason}")
    return np.array([result.prompt_token_ids + result.outputs[0].token_ids for result in results], np.int32)
