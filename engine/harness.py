"""An adapter for lm-evaluation-harness. It needs the extra `eval`. Importing it registers the model `headrace`."""

import json
from typing import Any

from lm_eval import utils
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text

from ..model.base.errors import HeadraceError, OptionError, RequestError, brief
from .common.request_options import SamplingParams
from .core.calls import LoraChoice
from .llm import LLM, engine_of

__all__ = ["HeadraceLM"]

_REQUESTS_AT_ONCE = 4096  # after each group, lm-eval's cache has its results


@register_model("headrace")
class HeadraceLM(TemplateLM):
    """`pretrained` is an `LLM`, or a model to build one from with the other keywords.

    Tokenising, truncating and windows follow lm-eval's `hf` backend, so that the scores can be compared.
    The engine chooses its own batches and device, whatever the harness passes for them.
    """

    def __init__(
        self,
        pretrained: LLM | str,
        *,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        add_bos_token: bool | None = None,
        enable_thinking: bool | None = None,
        lora_request: LoraChoice = None,
        batch_size: Any = None,
        max_batch_size: Any = None,
        device: Any = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if isinstance(pretrained, LLM) and options:
            raise OptionError(f"{min(options)} is for building an LLM, and pretrained already is one")
        self.llm = pretrained if isinstance(pretrained, LLM) else LLM(pretrained, **options)
        self._opened = engine_of(self.llm).opened
        # A window's last token is scored and is no input, but it has its place in the engine's context.
        self.max_length = self.llm.max_model_len - 1 if max_length is None else max_length
        if not 0 < self.max_length < self.llm.max_model_len:
            raise OptionError(f"max_length={max_length} must be from 1 to {self.llm.max_model_len - 1}")
        self.max_gen_toks = max_gen_toks
        self._thinking = enable_thinking
        self._lora = lora_request
        if self._opened.adapters.find(lora_request) is None and options.get("lora_modules"):
            raise OptionError("lora_modules alone would score the base model; name the adapter in lora_request")
        self._tokenizer = self._opened.tokenizer
        if not isinstance(add_bos_token, bool | None):
            raise OptionError(f"add_bos_token must be true or false, not {brief(add_bos_token)}")
        self._add_bos_token = add_bos_token

    @property
    def eot_token_id(self) -> int:
        if (token := self._opened.main_end_id) is None:
            raise RequestError("this task needs a model with an end token")
        return token

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self._tokenizer.bos_token_id is None else self._tokenizer.bos_token_id

    @property
    def tokenizer_name(self) -> str:
        return f"{self._opened.options.tokenizer or self._opened.name} {self._thinking}".replace("/", "__")

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str):
            raise OptionError("chat templates can't be chosen by name; set apply_chat_template to true")
        return self._tokenizer.chat_template.templates.get("default") if chat_template else None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        return self._tokenizer.chat_template.render(
            chat_history,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            enable_thinking=self._thinking,
        )

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        start = self._tokenizer.bos_token_id
        if add_special_tokens is None:
            add_special_tokens = self._add_bos_token is not False
        tokens = self._tokenizer.encode(string, add_special_tokens)
        if add_special_tokens and self._add_bos_token and start is not None and tokens[:1] != [start]:
            return [start, *tokens]
        return tokens

    def _loglikelihood_tokens(self, requests: list[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        results = []
        for start in range(0, len(requests), _REQUESTS_AT_ONCE):
            group = requests[start : start + _REQUESTS_AT_ONCE]
            pairs = []
            for _, context, continuation in group:
                if len(continuation) > self.max_length:
                    raise RequestError(f"a continuation has {len(continuation)} tokens; raise max_model_len")
                pairs.append((context[-(self.max_length + 1 - len(continuation)) :], [continuation]))
            scores = self.llm.score_batch(pairs, use_tqdm=not disable_tqdm, lora_request=self._lora)
            for (key, *_), (score,) in zip(group, scores, strict=True):
                results.append((score.logprob, score.is_greedy))
                if key is not None:
                    self.cache_hook.add_partial("loglikelihood", key, results[-1])
        return results

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        def windows(text: str) -> list[Any]:
            rolling = utils.get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self.max_length, 1)
            return [(None, *utils.make_disjoint_window(window)) for window in rolling]

        texts = [windows(request.args[0]) for request in requests]
        scores = iter(self._loglikelihood_tokens([window for text in texts for window in text], disable_tqdm))
        totals = [sum((next(scores)[0] for _ in text), 0.0) for text in texts]
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        texts = []
        for start in range(0, len(requests), _REQUESTS_AT_ONCE):
            group = [request.args for request in requests[start : start + _REQUESTS_AT_ONCE]]
            prompts, settings = zip(*(self._generation(*args) for args in group), strict=True)
            results = self.llm.generate(
                list(prompts), list(settings), use_tqdm=not disable_tqdm, lora_request=self._lora
            )
            for args, params, result in zip(group, settings, results, strict=True):
                if (output := result.outputs[0]).finish_reason in ("error", "abort"):
                    raise HeadraceError(f"generation failed: {output.stop_reason or output.finish_reason}")
                texts.append(postprocess_generated_text(output.text, params.stop, None))
                self.cache_hook.add_partial("generate_until", args, texts[-1])
        return texts

    def _generation(self, context: str, given: dict[str, Any]) -> tuple[list[int], SamplingParams]:
        settings = dict(normalize_gen_kwargs(given, self.max_gen_toks))
        length = settings.pop("max_gen_toks")
        stops = settings.pop("until")
        _ = settings.pop("do_sample")
        if length >= self.max_length:
            raise RequestError(f"max_gen_toks={length} leaves no room in {self.max_length} tokens; raise max_model_len")
        settings.setdefault("temperature", float(bool(given.get("do_sample"))))
        if self._tokenizer.think_ids:  # it never binds, and it has the engine watch for a thought after a prompt of ids
            settings.setdefault("thinking_token_budget", length)
        try:
            params = SamplingParams(max_tokens=length, stop=[stop for stop in stops if stop], **settings)
        except OptionError as error:
            raise OptionError(f"in the task's generation settings {json.dumps(given, default=str)}: {error}") from None
        return self.tok_encode(context)[length - self.max_length :] or [self.prefix_token_id], params
