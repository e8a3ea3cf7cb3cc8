"""OpenAI's response bodies, whole or in chunks, for batch jobs and the server."""

import dataclasses
import hashlib
import time
from collections.abc import Sequence
from typing import Any

from ...model.base.errors import ContextLengthError, HeadraceError
from ..common.outputs import CompletionOutput, RequestOutput
from ..core.opened import OpenedModel
from ..text.conversation import short_id
from .calls import CallFinder, ThoughtFilter, ToolCall
from .logprobs import Speller
from .requests import CHAT, COMPLETIONS, ApiRequest

Json = dict[str, Any]


def usage(results: Sequence[RequestOutput]) -> dict[str, int]:
    prompt = sum(len(result.prompt_token_ids) for result in results)
    return token_counts(prompt, sum(len(output.token_ids) for result in results for output in result.outputs))


def token_counts(prompt: int, completion: int) -> dict[str, int]:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def error_code(error: HeadraceError) -> str:
    return "context_length_exceeded" if isinstance(error, ContextLengthError) else "invalid_request"


class _Choice:
    """What is remembered of a choice between its pieces."""

    def __init__(self, request: ApiRequest, opened: OpenedModel) -> None:
        tokenizer = opened.tokenizer
        params = request.params
        skipped = tokenizer.special_ids - tokenizer.mark_ids if params.skip_special_tokens else frozenset()
        if not params.include_stop_str_in_output:
            skipped = skipped.union(params.stop_token_ids, () if params.ignore_eos else opened.end_ids)
        self.speller = Speller(tokenizer, skipped)
        self.finder = request.tools and CallFinder(request.tools)
        self.thought = request.tools and ThoughtFilter(request.tools)
        self.calls = 0


class Replier:
    """Answers one request. It takes each output once, whole, or else each of its pieces in turn."""

    def __init__(self, request: ApiRequest, name: str, model: str, opened: OpenedModel) -> None:
        self._request = request
        self._name = name
        self._opened = opened
        self._chat = request.url == CHAT
        self._head = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{request.request_id or name}",
            "created": int(time.time()),
            "model": model,
        }
        self._choices: dict[int, _Choice] = {}  # those that have begun, by index
        self._prompt_tokens: dict[int, int] = {}  # of the prompts that have begun to stream
        self._streamed_tokens = 0

    def body(self, results: Sequence[RequestOutput]) -> Json:
        choices = [self._choice(i, result, output) for i, result in enumerate(results) for output in result.outputs]
        kind = "chat.completion" if self._chat else "text_completion"
        prompt = self._prompt_logprobs(results[0]) | self._prompt_ids(results[0]) if self._chat else {}
        return self._head | {"object": kind, "choices": choices, "usage": usage(results), **prompt}

    def chunk(self, choices: list[Json]) -> Json:
        return self._head | {"object": "chat.completion.chunk" if self._chat else "text_completion", "choices": choices}

    def chunks(self, prompt: int, piece: RequestOutput) -> list[Json]:
        self._prompt_tokens[prompt] = len(piece.prompt_token_ids)
        chunks = []
        for output in piece.outputs:
            if self._chat and output.index not in self._choices:
                # It stands alone, since OpenAI's SDK counts the logprobs of a choice's first chunk twice.
                delta = {"role": "assistant", "content": ""}
                opening = {"index": output.index, "delta": delta, "logprobs": None, "finish_reason": None}
                chunks.append(self.chunk([opening]) | self._prompt_ids(piece) | self._running_usage())
            self._streamed_tokens += len(output.token_ids)
            chunks.append(self.chunk([self._choice(prompt, piece, output)]) | self._running_usage())
        return chunks

    def plain(self, result: RequestOutput) -> Json:
        """The fields of a plain batch line's result."""
        choices = []
        for output in result.outputs:
            choice = _Choice(self._request, self._opened)
            logprobs = {} if output.logprobs is None else {"logprobs": self._chat_logprobs(choice, output)}
            text, extras, ending = self._split_output(choice, output)
            choices.append({"text": text, **extras, **ending, **logprobs})
        many = {"choices": choices} if choices[1:] else {}
        return {**choices[0], "usage": usage([result]), **many, **self._prompt_logprobs(result)}

    def _split_output(self, choice: _Choice, output: CompletionOutput) -> tuple[str, Json, Json]:
        """The text, the reasoning and tool calls beside it, and how the output ended."""
        text = output.raw_text if self._request.url == COMPLETIONS else output.text
        reasoning = output.reasoning
        truncated = output.reasoning_truncated
        finished = output.finish_reason is not None
        ending: Json = {"finish_reason": output.finish_reason, "stop_reason": output.stop_reason}
        calls: list[ToolCall] = []
        if choice.thought and reasoning is not None:
            unclosed = truncated and output.finish_reason == "stop"
            reasoning, made = choice.thought.feed(reasoning, over=finished or bool(text), unclosed=unclosed)
            text += made
            truncated = truncated and not made
        if choice.finder:
            text, calls = choice.finder.feed(text, last=finished)
            if choice.finder.found and output.finish_reason == "stop":
                ending["finish_reason"] = "tool_calls"
        extras: Json = {}
        if reasoning is not None:
            ending["reasoning_truncated"] = truncated
            if self._request.include_reasoning:
                extras["reasoning"] = reasoning
        if calls:
            extras["tool_calls"] = [self._call(choice, output.index, call) for call in calls]
        if self._request.token_ids:
            ending["token_ids"] = output.token_ids
        return text, extras, ending

    def _call(self, choice: _Choice, index: int, call: ToolCall) -> Json:
        number = choice.calls
        choice.calls += 1
        name = "call_" + hashlib.blake2b(f"{self._name} {index} {number}".encode(), digest_size=12).hexdigest()
        tools = self._request.tools
        assert tools is not None
        entry = {"id": short_id(name) if tools.short_ids else name, **tools.offers[call.name].call(call.arguments)}
        if self._request.stream:
            entry["index"] = number
            if "custom" in entry:  # OpenAI's client allows a chunk no type but `function`
                del entry["type"]
        return entry

    def _choice(self, prompt: int, result: RequestOutput, output: CompletionOutput) -> Json:
        request = self._request
        index = prompt * request.params.n + output.index
        first = index not in self._choices
        if first:
            self._choices[index] = _Choice(request, self._opened)
        choice = self._choices[index]
        text, extras, ending = self._split_output(choice, output)
        if self._chat:
            message = {"content": None if "tool_calls" in extras and not text else text, **extras}
            logprobs = None if output.logprobs is None else {"content": self._chat_logprobs(choice, output)}
            said = {"delta": message} if request.stream else {"message": {"role": "assistant"} | message}
            return {"index": index, **said, "logprobs": logprobs, **ending}
        spelled = []
        if request.echo and first:
            ids = result.prompt_token_ids
            whole = None if request.params.truncate_prompt_tokens else result.prompt
            echoed = self._opened.tokenizer.decode(ids) if whole is None else whole
            text = echoed + text
            if result.prompt_logprobs:
                spelled = choice.speller.prompt(echoed, ids, result.prompt_logprobs)
        listed = None
        if output.logprobs is not None:
            spelled += choice.speller.output(output.token_ids, output.logprobs, output.finish_reason is not None)
            listed = choice.speller.for_completions(spelled)
        scored = {} if request.echo else self._prompt_logprobs(result)
        prompt_ids = self._prompt_ids(result) if first else {}
        return {"index": index, "text": text, **extras, "logprobs": listed, **ending, **scored, **prompt_ids}

    def _chat_logprobs(self, choice: _Choice, output: CompletionOutput) -> list[Json]:
        spelled = choice.speller.output(output.token_ids, output.logprobs or [], output.finish_reason is not None)
        return choice.speller.for_chat(spelled, self._request.params.logprobs or 0)

    def _prompt_ids(self, result: RequestOutput) -> Json:
        return {"prompt_token_ids": result.prompt_token_ids} if self._request.token_ids else {}

    def _running_usage(self) -> Json:
        if not self._request.running_usage:
            return {}
        return {"usage": token_counts(sum(self._prompt_tokens.values()), self._streamed_tokens)}

    @staticmethod
    def _prompt_logprobs(result: RequestOutput) -> Json:
        if result.prompt_logprobs is None:
            return {}
        listed = [{str(t): dataclasses.asdict(e[t]) for t in e} if e else None for e in result.prompt_logprobs]
        return {"prompt_logprobs": listed}
