"""Turns a record into requests, and their outputs or its error into a result."""

import hashlib
import json
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...model.errors import HeadraceError, OptionError, RequestError, brief
from .. import openai
from ..frontend import CHAT_KEYS, Frontend, Prepared, Prompt
from ..options import MAX_SAMPLES, SamplingParams, suggest
from ..outputs import RequestOutput
from ..replies import Replier, usage
from .json_reader import parse
from .options import BatchOptions
from .streams import Record
from .table_reader import Wanted, fold

log = logging.getLogger("headrace")

_SOURCES = ("prompt", "messages", "prompt_token_ids")
_PROMPT_OPTIONS = (*CHAT_KEYS, "add_special_tokens")
_KEYS = frozenset((*_SOURCES, *_PROMPT_OPTIONS, *openai.SETTING_KEYS, *openai.TOOL_KEYS))
_RESULT_KEYS = frozenset(
    (
        *("id", "text", "reasoning", "reasoning_truncated", "finish_reason", "stop_reason", "token_ids", "logprobs"),
        *("choices", "usage", "error", "line", "input_digest", "custom_id", "response"),
        *("tool_calls", "prompt_logprobs"),
    )
)
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^\W\d][\w .-]*)\}")


def digest(record: Record) -> str:
    """Of a record's content, not its bytes, so that saving the input in another way changes nothing."""
    content = json.dumps([record.default_id, record.fields, record.error is None], sort_keys=True)
    return hashlib.blake2b(content.encode(), digest_size=8).hexdigest()


@dataclass
class Line:
    record: Record
    is_openai: bool
    id: str | int | None = None
    carried: dict[str, Any] = field(default_factory=dict)
    fields: dict[str, Any] = field(default_factory=dict)  # what the engine reads
    error: str | None = None
    call: openai.Call | None = None


class Finished(NamedTuple):
    result: dict[str, Any]
    usage: dict[str, int]


class Interpreter:
    def __init__(self, frontend: Frontend, defaults: SamplingParams, options: BatchOptions, seed: int) -> None:
        self._frontend, self._model, self._defaults, self._options, self._seed = (
            frontend,
            frontend.model,
            defaults,
            options,
            seed,
        )
        self._first_lines: dict[bytes, int] = {}  # by a hash of each id so far, which is smaller than a long id
        self._openai_file = False
        self._said: set[str] = set()
        self._columns = [options.prompt_column] if options.prompt_column else []
        if options.template is not None:
            self._columns = [name for name in _PLACEHOLDER.findall(options.template) if name]
            if not self._columns:
                raise OptionError(f"template={brief(options.template)} names no column; write one as {{name}}")

    @property
    def wanted(self) -> Wanted:
        return [self._columns] if self._columns else [[source] for source in _SOURCES]

    def identify(self, record: Record) -> Line:
        """Sees every record in order, finished or not and in any shard, so that a repeated id is always noticed."""
        fields = record.fields
        if not record.error:
            self._openai_file = "body" in fields and ("custom_id" in fields or "url" in fields)
        line = Line(record, self._openai_file, error=record.error)
        if record.error:
            return line  # with no id: its line number might be another line's id
        column = "custom_id" if line.is_openai else self._options.id_column or "id"
        key = _find(fields, column)
        name = None if key is None else fields[key]
        if isinstance(name, float) and name.is_integer():  # what pandas makes of a column of ids with a gap
            name = int(name)
        line.carried = {other: value for other, value in fields.items() if other != key}
        if name in (None, "") and not line.is_openai and (key is not None or not self._options.id_column):
            name = record.default_id
        if not isinstance(name, str | int) or isinstance(name, bool):
            line.error = f"{column} must be text or a whole number, not {brief(name)}" if key else f"it has no {column}"
            return line
        first = self._first_lines.setdefault(_hash(name), record.line)
        if first == record.line:
            line.id = name
        else:  # with no id either, so that the output holds exactly one result for each
            line.error = f"the id {brief(name)} is already that of line {first}"
        return line

    def prepare(self, line: Line, input_format: str | None, max_model_len: int) -> list[Prepared]:
        """The line's requests, or none with `line.error` set."""
        try:
            if line.is_openai:
                line.fields = {key: line.carried.pop(key, None) for key in ("method", "url", "body")}
            else:
                self._split_plain(line, input_format)
            if line.error:
                return []
            line.call = call = self._read_openai(line.fields) if line.is_openai else self._read_plain(line.fields)
            if len(call.prompts) * call.params.n > MAX_SAMPLES:
                raise RequestError(f"it asks for more than the limit of {MAX_SAMPLES} outputs")
            prepared = []
            for index, prompt in enumerate(call.prompts):
                seed = int.from_bytes(_hash(f"{self._seed} {index} {line.id}")[:8])
                params = (
                    call.params if call.params.seed not in (None, -1) else call.params.model_copy(update={"seed": seed})
                )
                prepared.append(self._frontend.prepare(self._with_chat_options(prompt), params, max_model_len))
            return prepared
        except HeadraceError as error:
            line.error = line.error or str(error)
            return []

    def _read_openai(self, fields: Mapping[str, Any]) -> openai.Call:
        if str(fields["method"]).upper() != "POST":
            raise RequestError(f"method must be POST, not {brief(fields['method'])}")
        call = openai.parse_body(fields["url"], fields["body"], self._defaults)
        if fields["body"].get("model") not in (None, self._model):
            self._say_once(
                "model", f"The input names the model {brief(fields['body']['model'])}; {self._model} answers"
            )
        return call

    def _split_plain(self, line: Line, input_format: str | None) -> None:
        """Moves what the engine reads out of the carried fields. Columns that the prompt is made of stay data."""
        used = {_find(line.record.fields, column) for column in self._columns}
        for key in list(line.carried):
            name = fold(key)
            if key in used or (self._columns and name in _SOURCES):
                continue
            if name not in _KEYS:
                if len(self._said) < 1000 and key not in self._said:
                    self._say_once(key, _typo_warning(key))
                continue
            value = line.carried.pop(key)
            if name in line.fields:
                raise RequestError(f"it has {name} twice, spelled in two ways")
            if input_format in ("csv", "tsv") and name != "prompt":
                self._say_once(name, "" if name in _SOURCES else f"The column {brief(key)} sets {name} for its row")
                value = _read_cell(name, value)
            if value is not None:
                line.fields[name] = value
        if self._columns:
            line.fields |= self._prompt_from_columns(line.record.fields)

    def _prompt_from_columns(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        def cell(column: str) -> Any:
            if (key := _find(fields, column)) is None or fields[key] is None:
                raise RequestError(f"it has no {brief(column)}")
            return fields[key]

        def fill(match: re.Match[str]) -> str:
            value = cell(match[1]) if match[1] else match[0][0]
            return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

        if self._options.template is not None:
            return {"prompt": _PLACEHOLDER.sub(fill, self._options.template)}  # one pass: a cell is never a template
        value = cell(self._columns[0])
        return {"messages" if isinstance(value, list) else "prompt": value}

    def _read_plain(self, fields: Mapping[str, Any]) -> openai.Call:
        if not fields.keys() & _SOURCES:
            raise RequestError("it has no prompt or messages; set prompt_column if the prompt has another name")
        prompt = {key: fields[key] for key in (*_SOURCES, *_PROMPT_OPTIONS) if key in fields}
        if (
            self._options.chat
            and "messages" not in prompt
            and isinstance(prompt.get("prompt"), str)
            and prompt["prompt"]
        ):
            prompt["messages"] = [{"role": "user", "content": prompt.pop("prompt")}]
        return openai.make_call("", [prompt], fields, self._defaults)

    def _with_chat_options(self, prompt: Prompt) -> Prompt:
        options = self._options
        assert isinstance(prompt, Mapping)
        if "messages" not in prompt:
            if options.system is not None or options.enable_thinking is not None or options.chat_template_kwargs:
                raise RequestError("the job has settings for conversations, and this is a plain prompt; set chat too")
            return prompt
        messages, own = prompt["messages"], prompt.get("chat_template_kwargs", {})
        match messages:
            case [{"role": role}, *_] if role != "system" and options.system is not None:
                messages = [{"role": "system", "content": options.system}, *messages]
        variables = (options.chat_template_kwargs or {}) | own if isinstance(own, dict) else own
        return {
            "enable_thinking": options.enable_thinking,
            **prompt,
            "messages": messages,
            "chat_template_kwargs": variables,
        }

    def finish(self, line: Line, results: Sequence[RequestOutput]) -> Finished:
        return Finished(self.result(line, results), usage(results))

    def result(self, line: Line, results: Sequence[RequestOutput]) -> dict[str, Any]:
        failures = [output.stop_reason for r in results for output in r.outputs if output.finish_reason == "error"]
        line.error = line.error or next(map(str, failures), None)
        number, mark = line.record.line, digest(line.record)
        error = None
        if line.error:
            code = "generation_failed" if failures else "invalid_request"
            error = {"code": code, "message": f"line {number}: {line.error}"}
        tokenizer, call = self._frontend.tokenizer, line.call
        fields: dict[str, Any]
        if line.is_openai:
            if error or not call:
                kind = "server_error" if failures else "invalid_request_error"
                status, body = 500 if failures else 400, {"error": {**(error or {}), "type": kind, "param": None}}
            else:
                status, body = 200, Replier(call, mark, self._model, tokenizer).body(results)
            response = {"status_code": status, "request_id": f"req_{mark}", "body": body}
            fields = {"id": f"batch_req_{mark}", "custom_id": line.id, "response": response, "error": error}
        elif error or not call:
            fields = {"id": line.id, "error": error}
        else:
            fields = {"id": line.id, **Replier(call, mark, self._model, tokenizer).plain(results[0])}
        for key, value in line.carried.items():
            name = key
            while name in _RESULT_KEYS or name in fields or (name != key and name in line.carried):
                name = f"input_{name}"
            fields[name] = value
        return fields | {"line": number, "input_digest": mark}

    def _say_once(self, topic: str, message: str) -> None:
        if topic not in self._said and message:
            log.warning("%s", message)
        self._said.add(topic)


def _hash(name: object) -> bytes:
    return hashlib.blake2b(str(name).encode(errors="surrogatepass"), digest_size=12).digest()


def _find(fields: Mapping[str, Any], column: str) -> str | None:
    """The field of that name, in any case."""
    if column in fields:
        return column
    folded = fold(column)
    return next((key for key in fields if fold(key) == folded), None)


def _typo_warning(key: str) -> str:
    guess = suggest(key, SamplingParams.model_fields, cutoff=0.85)
    return guess and f"The field {brief(key)} is no setting, so it is only carried to the result{guess}"


def _read_cell(name: str, text: str) -> Any:
    """A setting as a spreadsheet spells it. What can't be read stays text, which the setting then refuses."""
    if name == "stop" and not text.startswith('["'):
        return text or None
    word = text.strip()
    if word.lower() in ("", "true", "false"):
        return {"": None, "true": True, "false": False}[word.lower()]
    if re.search("token|seed|top_k", name) and re.fullmatch(r"[1-9]\d{0,2}\.000", word):
        return text  # 1.000 is one, or a thousand
    if re.fullmatch(r"-?(0,\d+|\d+,\d\d?)", word):  # a decimal comma. 1,000 could mean either, and is refused
        word = word.replace(",", ".")
    if re.fullmatch(r"[-+]?\d{1,30}", word):
        return int(word)
    if re.fullmatch(r"[-+]?(\d*\.\d+|\d+\.?)([eE][-+]?\d+)?", word):
        return float(word)
    try:
        return parse(word)
    except ValueError:
        return text
