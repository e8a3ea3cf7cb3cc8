"""Turns a record into requests, and their outputs or its error into a result."""

import hashlib
import json
import logging
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...checkpoints.adapters import Adapter
from ...model.base.errors import HeadraceError, RequestError, brief
from ..common.checked import suggest
from ..common.outputs import RequestOutput
from ..common.request_options import MAX_COMPLETIONS, SamplingParams
from ..core.opened import OpenedModel
from ..core.preparer import Prepared, Preparer
from ..core.prompts import Prompt
from ..inputs.json import parse
from ..inputs.reader import TABLES, TABLES_OF_TEXT
from ..inputs.streams import InputRecord
from ..inputs.table import Reading, fold
from ..openai import requests, routes
from ..openai.responses import Replier, error_code, token_counts, usage
from ..text.conversation import is_empty, is_reply, is_system
from .ids import Id, Ids, hashed
from .images import LineImages, with_images
from .options import LINE_SETTINGS, PROMPT_OPTIONS, BatchOptions
from .tasks.task import BatchTask
from .tasks.vectors import Vectors
from .template import Template, cell, find_key

log = logging.getLogger("headrace")

_SOURCES = ("prompt", "messages", "prompt_token_ids")
_SHAREGPT = "conversations"  # the messages, in a line that has none of those
_EMBEDDED = "text"  # the same for an embedding's prompt
_LIKE_IMAGES = ("image", "images", "image_path", "image_url", "picture", "photo")
_FOR_THE_LIBRARY = {
    "multi_modal_data": "use image_column, or image_url parts in its messages",
    "mm_processor_kwargs": "set it for the whole job",
}


def digest(record: InputRecord, images: str | None = None) -> str:
    """Of a record's content, not its bytes, so that saving the input in another way changes nothing."""
    content = json.dumps([record.default_id, record.fields, record.error is None], sort_keys=True) + (images or "")
    return hashlib.blake2b(content.encode(), digest_size=8).hexdigest()


def sequences_of(requests: Sequence[Prepared]) -> int:
    return sum(prepared.params.n for prepared in requests)


@dataclass
class Line:
    record: InputRecord
    is_openai: bool
    id: str | int | None = None
    carried: dict[str, Any] = field(default_factory=dict)
    fields: dict[str, Any] = field(default_factory=dict)  # what the engine reads
    error: str | None = None
    error_code: str = "invalid_request"  # in an OpenAI line's body
    request: requests.ApiRequest | None = None
    model: str | None = None  # the adapter's name, if it has one
    final_reply: dict[str, Any] | None = None  # the message that `drop_final_reply` took off
    images: str | None = None  # their digest, once they have been read


class Finished(NamedTuple):
    result: dict[str, Any]
    usage: dict[str, int]


class Interpreter:
    def __init__(
        self,
        opened: OpenedModel,
        task: BatchTask,
        defaults: SamplingParams,
        options: BatchOptions,
        seed: int,
        folder: str | None = None,
    ) -> None:
        """`folder` is the input's."""
        self._task = task
        self._embeds = isinstance(task, Vectors)
        self._last_resort = _EMBEDDED if self._embeds else _SHAREGPT
        self._images = LineImages(opened, options.image_column, folder)
        self._opened = opened
        self._model = opened.name
        self._defaults = defaults
        self._options = options
        self._seed = seed
        self._openai_file = False
        self.resumes_images = False  # a finished line has some
        self._said: set[str] = set()
        self._legacy = opened.legacy
        self._template = None
        if options.template is not None:
            self._template = Template(
                options.template, opened.tokenizer.markup, self._legacy, bool(options.image_column)
            )
        self._builds_prompt = bool(self._template or options.prompt_column)

    @property
    def reading(self) -> Reading:
        options = self._options
        names = [options.prompt_column] if options.prompt_column else [*_SOURCES, self._last_resort]
        wanted = [[name] for name in names]
        also_read = options.id_column or "id", *(options.setting_columns or ())
        needed = [options.image_column] if options.image_column else []
        sets = [[*columns, *needed] for columns in (self._template.wanted if self._template else wanted)]
        return Reading(sets, also_read, options.quoting, options.sheet, self._legacy, options.image_column)

    def is_unchanged(self, record: InputRecord, recorded: int) -> bool:
        """Since its result was written. That of a line which was refused doesn't cover its images."""
        if recorded == int(digest(record), 16):
            return True
        self.resumes_images = True
        return recorded == int(digest(record, self._images.digest(record)), 16)

    def _is_data(self, input_format: str | None) -> bool:
        """As against requests: whether a record is the user's own, whose columns may have any names."""
        return not self._legacy and (self._builds_prompt or self._embeds or input_format in TABLES)

    def _is_openai(self, record: InputRecord) -> bool:
        """A table of web pages or mails has a `body` too, and may have a `url` or a `custom_id`."""
        fields = record.fields
        is_request = isinstance(fields.get("body"), Mapping) and "url" in fields
        if self._builds_prompt and not self._legacy:
            return is_request and "custom_id" in fields
        return is_request or ("body" in fields and "custom_id" in fields)

    def stated_id(self, record: InputRecord) -> tuple[str | None, Any]:
        """The field with the record's id, and its value."""
        key = find_key(record.fields, self._id_column(record))
        name = None if key is None else record.fields[key]
        if isinstance(name, float) and name.is_integer():  # what pandas makes of a column of ids with a gap
            name = int(name)
        return key, name

    def _id_column(self, record: InputRecord) -> str:
        return "custom_id" if self._is_openai(record) else self._options.id_column or "id"

    def identify(self, record: InputRecord, ids: Ids) -> Line:
        """Sees every record in order, finished or not and in any shard, so that a repeated id is always noticed."""
        if not record.error:
            self._openai_file = self._is_openai(record)
        line = Line(record, self._openai_file, error=record.error)
        if record.error:
            return line  # with no id: its line number might be another line's id
        key, name = self.stated_id(record)
        line.carried = {other: value for other, value in record.fields.items() if other != key}
        column = self._id_column(record)
        is_missing = key is None and bool(self._options.id_column or line.is_openai)
        if name in (None, "") and not line.is_openai and not is_missing:
            line.id = ids.make(record.default_id)
            return line
        try:
            if not isinstance(name, Id) or isinstance(name, bool):
                raise RequestError(
                    f"{column} must be text or a whole number, not {brief(name)}" if key else f"it has no {column}"
                )
            ids.claim(name, record.line)
            line.id = name
        except RequestError as error:
            if ids.strict or is_missing:
                line.error = str(error)  # with no id, so that the output holds exactly one result for each
            else:
                line.id = ids.make(record.default_id)
            if key is not None:
                line.carried[key] = record.fields[key]
        return line

    def prepare(self, line: Line, input_format: str | None, preparer: Preparer) -> list[Prepared]:
        """The line's requests, or none with `line.error` set."""
        try:
            if line.is_openai:
                line.fields = {key: line.carried.pop(key, None) for key in ("method", "url", "body")}
            else:
                self._split_plain(line, input_format)
            if line.error:
                return []
            if line.is_openai and self._task.name:
                raise RequestError(
                    f"an OpenAI line says itself what it asks for, so it can't be in a job of {self._task.name}"
                )
            request = self._read_openai(line.fields) if line.is_openai else self._read_plain(line.fields)
            request = line.request = request.for_model(self._opened)
            if len(request.prompts) * request.params.n > MAX_COMPLETIONS:
                raise RequestError(f"it asks for more than the limit of {MAX_COMPLETIONS} outputs")
            adapter = self._adapter_of(line, input_format)
            images = self._images.of_column(line.record)
            images_digest = self._images.digest(line.record)
            prepared = []
            for index, prompt in enumerate(request.prompts):
                if request.pooling is None and not self._embeds:
                    prompt = self._with_chat_options(line, prompt)
                if images:
                    assert isinstance(prompt, Mapping)
                    prompt = with_images(prompt, images)
                params = request.params
                if params.seed in (None, -1):
                    seed = int.from_bytes(hashed(f"{self._seed} {index} {line.id}")[:8])
                    params = params.model_copy(update={"seed": seed})
                prepared += self._task.prepare(request, preparer, prompt, params, adapter)
            line.images = images_digest
            return prepared
        except HeadraceError as error:
            line.error = line.error or str(error)
            line.error_code = error_code(error)
            return []

    def _adapter_of(self, line: Line, input_format: str | None) -> Adapter | None:
        """In a job with adapters, `model` names one or the model itself. In any other, it is only a label.

        Vectors are only of use if they are alike, so a job of embeddings applies its one adapter to every line.
        """
        named = self._opened.adapters.named
        if self._embeds:
            return next(iter(named.values()), None)
        fields = line.fields["body"] if line.is_openai else line.record.fields
        name = fields.get(find_key(fields, "model") or "model") if named or line.is_openai else None
        is_adapter = isinstance(name, str) and name.strip() in named
        if self._is_data(input_format) and not line.is_openai and "model" not in (self._options.setting_columns or ()):
            if is_adapter:
                raise RequestError(f"its model {brief(name)} is an adapter's name; add model to setting_columns")
            return None
        if isinstance(name, str) and is_adapter:
            line.model = name.strip()
            return named[line.model]
        if name not in (None, "", self._model):
            if named:
                raise RequestError(f"there is no model {brief(name)} here; use {' or '.join([self._model, *named])}")
            self._say_once("the model's name", f"The input names the model {brief(name)}; {self._model} answers")
        return None

    def _read_openai(self, fields: Mapping[str, Any]) -> requests.ApiRequest:
        if str(fields["method"]).upper() != "POST":
            raise RequestError(f"method must be POST, not {brief(fields['method'])}")
        return routes.parse_body(fields["url"], fields["body"], self._defaults)

    def _split_plain(self, line: Line, input_format: str | None) -> None:
        """Moves what the engine reads out of the carried fields. Columns that the prompt is made of stay data."""
        fields = line.record.fields
        column = self._options.prompt_column
        columns = self._template.columns(fields) if self._template else filter(None, [column])
        used = {find_key(fields, each) for each in columns}
        named = () if self._embeds else self._options.setting_columns
        settings = LINE_SETTINGS.intersection(named or ())
        if named is None and not self._is_data(input_format):
            settings = LINE_SETTINGS
        for key in list(line.carried):
            name = fold(key)
            if key in used or (self._builds_prompt and name in _SOURCES):
                continue
            if name in _SOURCES:
                self._take(line, name, line.carried.pop(key), input_format)
            elif name in settings:
                self._take(line, name, line.carried[key], input_format)
                if named is None and input_format not in (*TABLES_OF_TEXT, "parquet"):
                    del line.carried[key]
            elif name in _FOR_THE_LIBRARY and self._images.possible and not is_empty(line.carried[key]):
                raise RequestError(f"a line can't have {name}; {_FOR_THE_LIBRARY[name]}")
            elif name in _LIKE_IMAGES and self._images.possible and not (self._options.image_column or self._embeds):
                self._say_once(key, f"The model doesn't see the column {brief(key)}; if it should, set image_column")
            elif named is None and len(self._said) < 1000 and key not in self._said:
                self._say_once(key, _note_on_data(key, is_data=not settings))
        if self._template:
            line.fields["prompt"] = self._template.fill(fields)
        elif column:
            value = cell(fields, column)
            if not isinstance(value, str | list):
                raise RequestError(f"its {brief(column)} must be text, not {brief(value)}")
            line.fields["messages" if isinstance(value, list) else "prompt"] = value
        elif not line.fields.keys() & _SOURCES and (found := find_key(line.carried, self._last_resort)):
            if self._embeds:
                line.fields["prompt"] = line.carried[found]
            else:
                self._take(line, "messages", line.carried.pop(found), input_format)
        if len(line.fields.keys() & _SOURCES) > 1:  # a table has every column in every row
            line.fields = {name: value for name, value in line.fields.items() if name not in _SOURCES or value}
        if all(is_empty(line.fields.get(name)) for name in _SOURCES):
            sources = *_SOURCES, self._last_resort
            if empty := [key for key in fields if key in used or (not used and fold(key) in sources)]:
                raise RequestError(f"its {' and '.join(map(brief, empty))} {'are' if empty[1:] else 'is'} empty")
        elif not isinstance(line.fields.get("prompt", ""), str):
            raise RequestError(f"its prompt must be text, not {brief(line.fields['prompt'])}")

    def _take(self, line: Line, name: str, value: Any, input_format: str | None) -> None:
        if name in line.fields:
            raise RequestError(f"it has {name} twice, spelled in two ways")
        if input_format in TABLES_OF_TEXT and name != "prompt":
            value = _read_cell(name, value)
        if value is not None:
            line.fields[name] = value

    def _read_plain(self, fields: Mapping[str, Any]) -> requests.ApiRequest:
        if not fields.keys() & _SOURCES:
            other = _EMBEDDED if self._embeds else "messages"
            raise RequestError(f"it has no prompt or {other}; set prompt_column if the prompt has another name")
        prompt = {key: fields[key] for key in _SOURCES if key in fields}
        prompt |= {key: fields[key] for key in PROMPT_OPTIONS if not is_empty(fields.get(key))}
        if (self._options.chat or self._options.image_column) and "messages" not in prompt and "prompt" in prompt:
            prompt["messages"] = [{"role": "user", "content": prompt.pop("prompt")}]
        return requests.make_request("", [prompt], fields, self._defaults)

    def _with_chat_options(self, line: Line, prompt: Prompt) -> Prompt:
        options = self._options
        assert isinstance(prompt, Mapping)
        if "messages" not in prompt:
            if options.system is not None or options.enable_thinking is not None or options.chat_template_kwargs:
                raise RequestError("the job has settings for conversations, and this is a plain prompt; set chat too")
            return prompt
        messages = prompt["messages"]
        own = prompt.get("chat_template_kwargs")
        own = {} if is_empty(own) else own
        if isinstance(messages, list) and messages:
            messages = self._unanswered(line, messages, prompt)
            if options.system is not None and not is_system(messages[0]):
                messages = [{"role": "system", "content": options.system}, *messages]
        variables = (options.chat_template_kwargs or {}) | own if isinstance(own, dict) else own
        return {
            "enable_thinking": None if prompt.get("reasoning_effort") else options.enable_thinking,
            **prompt,
            "messages": messages,
            "chat_template_kwargs": variables,
        }

    def _unanswered(self, line: Line, messages: list[Any], prompt: Mapping[str, Any]) -> list[Any]:
        """Training sets end with the answer, which the model would then only repeat or follow up."""
        last = messages[-1]
        if not is_reply(last):
            return messages
        if "add_generation_prompt" in prompt or prompt.get("continue_final_message") or self._legacy:
            return messages
        if self._options.drop_final_reply and len(messages) > 1:
            if is_reply(messages[-2]):
                raise RequestError("its conversation ends with several replies; drop_final_reply takes off only one")
            line.final_reply = last
            return messages[:-1]
        if line.request and line.request.params.max_tokens == 0:  # it is only scored
            return messages
        raise RequestError(
            "its conversation ends with the assistant's reply; set drop_final_reply to answer without it. Or give the "
            "line add_generation_prompt: true for one more reply, or false with continue_final_message to go on"
        )

    def finish(self, line: Line, results: Sequence[RequestOutput]) -> Finished:
        prompt_tokens = self._task.prompt_tokens([each.prompt_token_ids for each in results])
        counts = token_counts(prompt_tokens, usage(results)["completion_tokens"])
        return Finished(self._result(line, results, counts), counts)

    def _result(self, line: Line, results: Sequence[RequestOutput], counts: dict[str, int]) -> dict[str, Any]:
        failures = [output.stop_reason for r in results for output in r.outputs if output.finish_reason == "error"]
        number = line.record.line
        mark = digest(line.record, line.images)
        request = line.request
        answer = {}
        if request and not (line.error or failures or line.is_openai):
            try:
                answer = self._task.answer(results, Replier(request, mark, self._model, self._opened).plain)
            except RequestError as failure:
                failures = [str(failure)]
        line.error = line.error or next(map(str, failures), None)
        error = None
        if line.error:
            code = "generation_failed" if failures else "invalid_request"
            error = {"code": code, "message": f"line {number}: {line.error}"}
        fields: dict[str, Any]
        if line.is_openai:
            if error or not request:
                kind = "server_error" if failures else "invalid_request_error"
                status = 500 if failures else 400
                body = {"error": {**(error or {}), "type": kind, "param": None}}
                if not failures:
                    body["error"]["code"] = line.error_code
            else:
                status = 200
                body = routes.replier_for(request, mark, line.model or self._model, self._opened).body(results)
            response = {"status_code": status, "request_id": f"req_{mark}", "body": body}
            fields = {"id": f"batch_req_{mark}", "custom_id": line.id, "response": response, "error": error}
        elif error or not request:
            fields = {"id": line.id, "error": error}
        else:
            fields = {"id": line.id, **answer, "usage": counts}
        if line.final_reply:
            fields["final_reply"] = line.final_reply
        carried = renamed(line.carried, self._task.result_keys.union(fields))
        return fields | carried | {"line": number, "input_digest": mark}

    def _say_once(self, topic: str, message: str) -> None:
        if topic not in self._said and message:
            log.warning("%s", message)
        self._said.add(topic)


def renamed(columns: Mapping[str, Any], taken: Collection[str]) -> dict[str, Any]:
    """The user's columns, with `input_` before each name that a result takes."""
    kept: dict[str, Any] = {}
    for key, value in columns.items():
        name = key
        while name in taken or name in kept or (name != key and name in columns):
            name = f"input_{name}"
        kept[name] = value
    return kept


def _note_on_data(key: str, is_data: bool) -> str:
    """For a field that sets nothing, in case it was meant to."""
    if is_data:
        is_setting = fold(key) in LINE_SETTINGS
        return f"The column {brief(key)} is only data. To make it a setting, name it in setting_columns" * is_setting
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
