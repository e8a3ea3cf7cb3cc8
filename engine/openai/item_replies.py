"""The reply of /v1/responses, whole or as events: a chat reply's thought, text and calls, each as an *item*."""

import copy
import dataclasses
import itertools
import time
from collections.abc import Sequence

from ..common.outputs import RequestOutput
from ..core.opened import OpenedModel
from .requests import CHAT, ApiRequest
from .responses import Json, Replier

_PARTS = {"reasoning": "reasoning_text", "message": "output_text"}  # the one part that an item of each type has
_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc", "custom_tool_call": "ctc"}


class ItemsReplier:
    """Like `Replier`. A whole reply is what the events build up."""

    def __init__(self, request: ApiRequest, name: str, model: str, opened: OpenedModel) -> None:
        self._chat = Replier(dataclasses.replace(request, url=CHAT, stream=True), name, model, opened)
        self._name = name
        self._caching = opened.caching
        self._closing_tag = opened.tokenizer.think_ids[1] if opened.tokenizer.think_ids else None
        self._items: list[Json] = []
        self._open: Json | None = None  # the item whose text is still coming
        self._pieces: list[str] = []  # of that text
        self._logprobs: list[Json] = []  # that wait for their text
        self._output_tokens = 0
        self._reasoning_tokens = 0
        self._thought_closed = False
        self._numbers = itertools.count()
        self._response: Json = {
            "id": f"resp_{request.request_id or name}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": self._items,
            "store": False,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **(request.repeated or {}),
        }

    def body(self, results: Sequence[RequestOutput]) -> Json:
        self.chunks(0, results[0])
        return self._response

    def opening(self) -> list[Json]:
        return [self._event(kind, response=self._response) for kind in ("created", "in_progress")]

    def chunks(self, _: int, piece: RequestOutput) -> list[Json]:
        events = []
        for chunk in self._chat.chunks(0, piece):
            (choice,) = chunk["choices"]
            delta = choice["delta"]
            self._logprobs += (choice["logprobs"] or {}).get("content", [])
            events += self._add_text("reasoning", delta.get("reasoning"))
            events += self._add_text("message", delta.get("content"))
            for call in delta.get("tool_calls", ()):
                events += self._add_call(call)
        self._count(piece)
        return events + self._finish(piece) if piece.finished else events

    def failure(self, error: Json) -> Json:
        """The event for an error in OpenAI's usual shape."""
        return {**error, **error["error"], "type": "error", "sequence_number": next(self._numbers)}

    def _count(self, piece: RequestOutput) -> None:
        for output in piece.outputs:
            for token in output.token_ids:
                self._output_tokens += 1
                if output.reasoning is not None and not self._thought_closed:
                    self._reasoning_tokens = self._output_tokens
                    self._thought_closed = token == self._closing_tag

    def _event(self, kind: str, **fields: object) -> Json:
        """With a copy of each field, as the items go on changing."""
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **copy.deepcopy(fields)}

    def _begin(self, kind: str, **fields: object) -> list[Json]:
        events = self._end("completed")
        item = {"id": f"{_PREFIXES[kind]}_{self._name}_{len(self._items)}", "type": kind, "status": "in_progress"}
        self._open = {**item, **fields}
        self._items.append(self._open)
        return [*events, self._event("output_item.added", output_index=len(self._items) - 1, item=self._open)]

    def _about_item(self, kind: str, **fields: object) -> Json:
        return self._event(kind, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _begin_text(self, kind: str) -> list[Json]:
        part: Json = {"type": _PARTS[kind], "text": ""}
        if kind == "message":
            events = self._begin(kind, role="assistant", content=[])
            part |= {"annotations": [], "logprobs": []}
        else:
            events = self._begin(kind, summary=[], content=[])
        self._items[-1]["content"].append(part)
        return [*events, self._about_item("content_part.added", content_index=0, part=part)]

    def _add_text(self, kind: str, text: str | None) -> list[Json]:
        if not text:
            return []
        events = [] if self._open and self._open["type"] == kind else self._begin_text(kind)
        self._pieces.append(text)
        more = {"logprobs": self._take_logprobs()} if kind == "message" else {}
        return [*events, self._about_item(f"{_PARTS[kind]}.delta", content_index=0, delta=text, **more)]

    def _take_logprobs(self) -> list[Json]:
        """Into the open message. As in a chat reply, they are those of every token."""
        taken = self._logprobs
        self._logprobs = []
        self._items[-1]["content"][0]["logprobs"] += taken
        return taken

    def _add_call(self, call: Json) -> list[Json]:
        kind, key = ("custom_tool_call", "input") if "custom" in call else ("function_call", "arguments")
        fields = call.get("custom") or call["function"]
        events = self._begin(kind, call_id=call["id"], **fields | {key: ""})
        self._items[-1][key] = fields[key]
        events.append(self._about_item(f"{kind}_{key}.delta", delta=fields[key]))
        events.append(self._about_item(f"{kind}_{key}.done", name=fields["name"], **{key: fields[key]}))
        return events + self._end("completed")

    def _end(self, status: str) -> list[Json]:
        """Of the open item, if there is one."""
        if (item := self._open) is None:
            return []
        events = []
        if item["type"] in _PARTS:
            (part,) = item["content"]
            part["text"] = "".join(self._pieces)
            more = {}
            if item["type"] == "message":
                self._take_logprobs()
                more["logprobs"] = part["logprobs"]
            events.append(self._about_item(f"{part['type']}.done", content_index=0, text=part["text"], **more))
            events.append(self._about_item("content_part.done", content_index=0, part=part))
        item["status"] = status
        self._open = None
        self._pieces = []
        return [*events, self._event("output_item.done", output_index=len(self._items) - 1, item=item)]

    def _finish(self, last: RequestOutput) -> list[Json]:
        cut_short = any(output.finish_reason == "length" for output in last.outputs)
        status = "incomplete" if cut_short else "completed"
        events = [] if self._items else self._begin_text("message")
        events += self._end(status)
        prompt = len(last.prompt_token_ids)
        written = prompt - last.num_cached_tokens if self._caching else 0
        self._response["status"] = status
        self._response["incomplete_details"] = {"reason": "max_output_tokens"} if cut_short else None
        self._response["usage"] = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": last.num_cached_tokens, "cache_write_tokens": written},
            "output_tokens": self._output_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": prompt + self._output_tokens,
        }
        return [*events, self._event(status, response=self._response)]
