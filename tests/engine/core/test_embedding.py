"""`embed` against the oracle's final states."""

import shutil

import numpy as np
import pytest
import tiny
from headrace import model
from headrace.checkpoints import load_params
from headrace.checkpoints.files import Source
from headrace.checkpoints.pooling import read_embedder
from headrace.engine import CheckpointError, HeadraceError, PoolingParams, RequestError, SamplingParams
from headrace.engine.core import calls
from oracle import Oracle


def final_states(folder, tokens):
    """With a head that is the identity above a row of zeros, logprobs are the states less that row's."""
    head = np.eye(tiny.VOCAB, 64)
    logprobs = Oracle(folder, tiny.load(folder) | {"lm_head.weight": head})(tokens)
    return logprobs[:, :64] - logprobs[:, 64:65]


def unit(vector):
    return vector / np.linalg.norm(vector)


def vectors(results):
    return [result.outputs.embedding for result in results]


def test_each_pooling_across_chunks_and_beside_other_requests(llm, checkpoint):
    prompts = tiny.prompts(1, 30, 200, 256, seed=9)
    states = [final_states(checkpoint("qwen3_5"), prompt) for prompt in prompts]
    llm.add_request("beside", "a", SamplingParams(max_tokens=200, ignore_eos=True))
    for params, pooled in (
        (None, lambda s: unit(s[-1])),
        (PoolingParams(pooling_type="MEAN", normalize=False), lambda s: s.mean(0)),
        (PoolingParams(pooling_type="cls", dimensions=8), lambda s: unit(s[0, :8])),
        (PoolingParams(truncate_prompt_tokens=20, use_activation=False), lambda s: s[:20][-1]),
    ):
        np.testing.assert_allclose(
            vectors(llm.embed(prompts, pooling_params=params)), [*map(pooled, states)], atol=1e-4
        )
    llm.abort("beside")
    llm.step()
    first, _, again = (llm.embed(prompts[2])[0] for _ in range(3))
    assert (again.outputs, again.num_cached_tokens) == (first.outputs, 192)
    with pytest.raises(RequestError, match="dimensions=65"):
        llm.embed("a", pooling_params=PoolingParams(dimensions=65))


def write_modules(folder, pooling, *more):
    kinds = ["Transformer", "Pooling", *more]
    modules = [{"path": f"{i}_{kind}", "type": f"sentence_transformers.models.{kind}"} for i, kind in enumerate(kinds)]
    tiny.write_json(folder / "modules.json", modules)
    (folder / "1_Pooling").mkdir(exist_ok=True)
    tiny.write_json(folder / "1_Pooling" / "config.json", pooling)


def test_an_embedding_model_with_no_head(tmp_path):
    folder = tiny.write(tmp_path / "model", "qwen3", architectures=["Qwen3Model"])
    states = final_states(folder, [1, 2, 3])
    tiny.save(
        folder, {name.removeprefix("model."): w for name, w in tiny.load(folder).items() if "lm_head" not in name}
    )
    write_modules(folder, {"pooling_mode_mean_tokens": True, "pooling_mode_lasttoken": False})
    llm = tiny.engine(folder)
    llm.update_weights({"lm_head.weight": np.zeros((tiny.VOCAB, 64))}, partial=True)  # it is no embedding table
    llm.save(tmp_path / "saved", format="safetensors")
    for engine in (llm, tiny.engine(tmp_path / "saved")):
        np.testing.assert_allclose(vectors(engine.embed([1, 2, 3])), [states.mean(0)], atol=1e-4)
        with pytest.raises(RequestError, match="no output head"):
            engine.generate("a")
    for refused in (lambda: llm.score("a", "b"), lambda: model.forward(load_params(folder), [1])):
        with pytest.raises(RequestError, match="no output head"):
            refused()

    write_modules(folder, {"pooling_mode": "lasttoken"}, "Normalize")
    np.testing.assert_allclose(vectors(tiny.engine(folder).embed([1, 2, 3])), [unit(states[-1])], atol=1e-4)
    for pooling, more, message in (({"pooling_mode_max_tokens": True}, (), "max_tokens"), ({}, ["Dense"], "Dense")):
        write_modules(folder, pooling, *more)
        with pytest.raises(CheckpointError, match=message):
            tiny.engine(folder).embed("a")

    llm.update_weights({"norm.weight": np.full(64, np.nan, np.float32)}, partial=True)
    with pytest.raises(HeadraceError, match="not finite"):
        llm.embed("a")


MESSAGES = dict.fromkeys(("text", "message"), {"method": "forward", "method_output_name": "last_hidden_state"})  # noqa: RUF024
PROMPTS = {"prompts": {"query": "Q: ", "document": "Doc: "}, "default_prompt_name": "query"}


def embedder(folder, pooling, model=None, transformer=None, **options):
    tiny.write(folder, "qwen3_5")
    write_modules(folder, pooling, "Normalize")
    tiny.write_json(folder / "config_sentence_transformers.json", model or {})
    tiny.write_json(folder / "sentence_bert_config.json", transformer or {})
    return tiny.engine(folder, **options)


def test_the_checkpoints_prompts_and_sizes(tmp_path):
    pooling = {"pooling_mode": "mean", "include_prompt": False}
    llm = embedder(tmp_path, pooling, PROMPTS | {"truncate_dim": 8}, {"do_lower_case": True, "max_seq_length": 9})
    shutil.rmtree(tmp_path / "1_Pooling")  # it was read at the start
    for name, lead in ((None, b"q: "), ("document", b"doc: "), ("", b"")):
        states = final_states(tmp_path, [*lead, *b"abc"])[len(lead) :]
        result = llm.embed("aBc", pooling_params=PoolingParams(prompt_name=name))
        np.testing.assert_allclose(vectors(result), [unit(states.mean(0))[:8]], atol=1e-4)
    with pytest.raises(RequestError, match="context length is 9 tokens"):
        llm.embed("a" * 7)
    with pytest.raises(RequestError, match="no prompt named 'passage'"):
        llm.embed("a", pooling_params=PoolingParams(prompt_name="passage"))


def test_the_tokenizers_limit_stands_in_for_the_models(tmp_path):
    write_modules(tiny.write(tmp_path, "qwen3_5"), {"pooling_mode": "mean"})
    tiny.write_json(tmp_path / "tokenizer_config.json", {"model_max_length": 32})
    assert read_embedder(Source(tmp_path), legacy=False).max_len == 32


def test_a_checkpoint_that_embeds_through_its_chat_template(tmp_path):
    settings = {"modality_config": MESSAGES, "processing_kwargs": {"chat_template": {"add_generation_prompt": True}}}
    llm = embedder(tmp_path, {"pooling_mode": "lasttoken"}, PROMPTS, settings)
    before = [tiny.IM_START, *b"system\nQ: ", tiny.IM_END, 10, tiny.IM_START, *b"user\n"]
    after = [tiny.IM_END, 10, tiny.IM_START, *b"assistant\n"]
    assert llm.embed("abc")[0].prompt_token_ids == [*before, *b"abc", *after]
    cut = PoolingParams(truncate_prompt_tokens=len(before + after) + 2)
    assert llm.embed("abc", pooling_params=cut)[0].prompt_token_ids == [*before, *b"ab", *after]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"transformer": {"config_kwargs": {"is_causal": False}}}, "config_kwargs"),
        ({"transformer": {"transformer_task": "text-generation"}}, "transformer_task"),
        ({"model": {"model_type": "SparseEncoder"}}, "SparseEncoder"),
        ({"hf_overrides": {"auto_map": {"AutoModel": "own.Model"}}}, "auto_map"),
    ],
)
def test_what_would_give_other_embeddings_is_refused(tmp_path, files, message):
    with pytest.raises(CheckpointError, match=message):
        embedder(tmp_path, {"pooling_mode": "mean"}, **files).embed("a")


def test_readings_start_again_after_a_swap(checkpoint):
    folder = checkpoint("qwen3_5")
    llm = tiny.engine(folder)
    engine = llm._engine
    (prompt,) = tiny.prompts(250)
    mean = PoolingParams(pooling_type="mean")
    requests = calls.for_embedding(engine, prompt, mean, None, {})
    requests.append(engine.preparer.prepare(prompt, SamplingParams(max_tokens=0, prompt_logprobs=0)))
    for by, request in enumerate(requests, start=2):
        with engine.inbox() as inbox:
            inbox.submit(0, "0", request)
            engine.loop._launch(engine.loop.scheduler.schedule())  # its first chunk alone
            llm.update_weights(
                {"model.embed_tokens.weight": tiny.load(folder)["model.embed_tokens.weight"] / by}, partial=True
            )
            while not (news := inbox.wait()):
                pass
        ((_, swapped),) = news
        (fresh,) = llm._run([request], "", use_tqdm=False)
        np.testing.assert_equal((swapped.embedding, swapped.prompt_logprobs), (fresh.embedding, fresh.prompt_logprobs))
