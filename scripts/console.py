"""What `generate` and `chat` share: reading a prompt, streaming the reply to stdout, and reporting its speed."""

import contextlib
import dataclasses
import json
import logging
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from absl import flags as absl_flags

from ..engine import LLM, CompletionOutput, HeadraceError, OptionError, RequestError, RequestOutput, SamplingParams
from ..engine.core.preparer import Prompt
from ..engine.device.hardware import CPU_DEFAULTS
from ..engine.llm import engine_of
from . import flags, reading, stopwatch

log = logging.getLogger("headrace")

_STDIN_WAIT = 3  # seconds, for the first text on stdin beside --prompt


def define(values: flags.Values) -> None:
    absl_flags.DEFINE_string("prompt", None, "The text. What is piped to stdin goes before it.", flag_values=values)
    text = f"Beside --prompt: wait for stdin, or ignore it. Unset: read it all, if it begins within {_STDIN_WAIT} s."
    absl_flags.DEFINE_bool("stdin", None, text, flag_values=values)
    absl_flags.DEFINE_enum(
        "output_format", "text", ["text", "json"], "text streams; json prints one object a reply.", flag_values=values
    )
    flags.define_engine(values, adapters=True)
    flags.define_sampling(values)


def interactive(values: flags.Values) -> bool:
    return values.prompt is None and values.stdin is None and reading.stdin_is_terminal()


@contextlib.contextmanager
def prompt_of(values: flags.Values) -> Iterator[str]:
    """The text of stdin and then `--prompt`, to be answered in the block. Text that comes too late is an error."""
    wanted = values.stdin
    silent = False
    if wanted is None:
        wanted = values.prompt is None or not reading.stdin_is_terminal()
        silent = wanted and values.prompt is not None and not reading.stdin_is_ready(_STDIN_WAIT)
    if silent:
        log.warning(
            "Going on without stdin, which was silent for %d s; --stdin waits, and --nostdin doesn't", _STDIN_WAIT
        )
    piped = _read_to_the_end(values) if wanted and not silent else ""
    if wanted and reading.stdin_is_terminal():
        stopwatch.restart()
    text = "\n\n".join(part for part in (piped, values.prompt) if part)
    if not text:
        raise RequestError('the prompt is empty; give --prompt="..." or send text to stdin')
    yield text
    if silent and reading.stdin_is_ready(0) and sys.stdin.buffer.read(1):
        raise RequestError("text came on stdin too late, so the reply did not see it; add --stdin to wait for it")


def _read_to_the_end(values: flags.Values) -> str:
    notice = threading.Timer(_STDIN_WAIT, log.info, ["Waiting for stdin to end; --nostdin would ignore it"])
    if values.prompt is not None:
        notice.start()
    try:
        return reading.read_stdin()
    finally:
        notice.cancel()


def start(values: flags.Values) -> LLM:
    """With room for the samples of one prompt, which are all that it runs at once."""
    samples = _sampling_settings(values).get("n", 1)
    options = flags.engine_options(values)
    flags.only_adapter(values)
    if samples <= CPU_DEFAULTS.max_num_seqs and not options.keys() & {"max_num_seqs", "max_num_batched_tokens"}:
        options["max_num_seqs"] = samples
    return LLM(flags.model_name(values), **options)


def sampling_params(llm: LLM, values: flags.Values) -> SamplingParams:
    """Settings that no flag gives are the checkpoint's."""
    return llm.get_default_sampling_params().clone(**_sampling_settings(values))


def _sampling_settings(values: flags.Values) -> dict[str, Any]:
    settings = flags.sampling_settings(values)
    if values.output_format == "text" and (
        settings.keys() & {"logprobs", "prompt_logprobs"} or values.detokenize is False
    ):
        raise OptionError(
            "--logprobs, --prompt_logprobs and --nodetokenize show only in JSON; add --output_format=json"
        )
    return settings


def reply(llm: LLM, prompt: Prompt, params: SamplingParams, values: flags.Values) -> str:
    """Prints a prompt's reply and its speed. Returns the first sample's text."""
    adapter = flags.only_adapter(values)
    if values.output_format == "json":
        (result,) = llm.generate([prompt], params, lora_request=adapter)
        fields = {name: value for name, value in dataclasses.asdict(result).items() if name != "embedding"}
        print(json.dumps(fields, ensure_ascii=False), flush=True)
    else:
        stream: Any = llm.stream([prompt], params, lora_request=adapter)
        with contextlib.closing(stream):
            result = _print_stream(stream, params.n)
    for output in result.outputs:
        if output.finish_reason == "error":
            raise HeadraceError(f"generation failed: {output.stop_reason}")
        if output.reasoning_truncated:
            log.warning("The model was still thinking; raise --max_tokens, or set --thinking_token_budget")
        elif output.finish_reason == "length" and len(output.token_ids) != params.max_tokens:
            log.warning("The reply was cut off by the end of the context, max_model_len=%d", llm.max_model_len)
    log.info("%s", _speed(llm, result))
    return result.outputs[0].text


def _print_stream(pieces: Iterable[RequestOutput], n: int) -> RequestOutput:
    """Streams the first sample, and prints any others after it. Reasoning goes to stderr. Returns the pieces joined."""
    outputs = [CompletionOutput(index, "", [], None, None, None, None) for index in range(n)]
    thinking = False
    for piece in pieces:
        for part in piece.outputs:
            whole = outputs[part.index]
            whole.text += part.text
            whole.raw_text += part.raw_text
            whole.token_ids += part.token_ids
            whole.finish_reason = part.finish_reason
            whole.stop_reason = part.stop_reason
            whole.reasoning_truncated = part.reasoning_truncated
            if part.index == 0:
                if part.reasoning or (thinking and (part.text or part.finish_reason)):
                    thinking = not (part.text or part.finish_reason)
                    print(part.reasoning or "", end="" if thinking else "\n\n", file=sys.stderr, flush=True)
                print(part.text, end="", flush=True)
    print(*(f"\n--- sample {output.index + 1} of {n} ---\n{output.text}" for output in outputs[1:]), sep="", flush=True)
    return dataclasses.replace(piece, outputs=outputs)


def _speed(llm: LLM, result: RequestOutput) -> str:
    prompt = len(result.prompt_token_ids)
    lengths = [len(output.token_ids) for output in result.outputs]
    first = result.metrics.first_token_latency or 0
    total = result.metrics.latency or 0
    waited = stopwatch.seconds() - (total - first)  # the engine's own times leave out starting and compiling
    line = f"{prompt} tokens in, {sum(lengths)} out; first token in {waited:,.2f} s"
    if waited > first + 0.1:
        line += f" ({first:,.2f} s of it for the prompt)"
    if total <= first:
        return line
    tokens = sum(max(length - 1, 0) for length in lengths)
    seconds = total - first
    line += f", then {tokens / seconds:,.1f} tokens/s"
    stats = llm.stats()
    if stats.draft_tokens:  # a step then yields several tokens, and its bytes are not known
        return f"{line}, with {stats.accepted_tokens / stats.draft_tokens:.0%} of drafted tokens accepted so far"
    steps = [[prompt + step for length in lengths if step < length] for step in range(1, max(lengths))]
    moved = sum(map(engine_of(llm).layout.decode_bytes, steps))
    return f"{line}, {moved / seconds / 1e9:,.1f} GB/s"
