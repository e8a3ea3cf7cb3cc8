"""What each drafter drafts, against NumPy, and the options that choose it."""

import contextlib
import json

import jax
import jax.numpy as jnp
import numpy as np
import parity
import pytest
import tiny
from headrace.engine import CheckpointError, OptionError, SamplingParams, run_batch
from headrace.engine.common.speculative_config import SpeculativeConfig
from headrace.engine.device import lowering, weights
from headrace.engine.device.programs.admit import Admit
from headrace.engine.device.programs.decode import Decode
from headrace.engine.device.programs.prefill import Prefill
from headrace.engine.device.programs.sample import Sample
from headrace.engine.device.speculation import ngram
from headrace.engine.device.speculation.drafter import Drafter, Wanted
from headrace.engine.device.speculation.speculate import Speculate
from headrace.engine.device.state import State
from headrace.model.backends.native import Native
from headrace.model.cache import PagedCache
from headrace.scripts.main import main
from oracle import Oracle, round_to_int4
from scripted import bits
from serving import Served

PINNED = {"num_speculative_tokens_per_batch_size": [[1, 64, 3]]}


def look_up(text, shortest, longest, wanted):
    for length in range(min(longest, len(text) - 1), shortest - 1, -1):
        for end in range(length, len(text)):
            if text[end - length : end] == text[-length:]:
                return (text[end:] * wanted)[: wanted if length == longest else min(wanted, length)]
    return []


@pytest.mark.parametrize(("shortest", "longest", "window"), [(1, 1, 64), (2, 5, 64), (3, 8, 32)])
def test_lookup(shortest, longest, window, monkeypatch):
    monkeypatch.setattr(ngram, "SEARCHED", window)
    rng, rows = np.random.default_rng(0), 200
    tokens, table = rng.integers(0, 3, (rows * 8, 8), np.int32), rng.permutation(rows * 8).reshape(rows, 8)
    positions, wanted = rng.integers(0, 57, rows), rng.integers(1, 8, rows)
    state = State(PagedCache((), jnp.asarray(table), 8), None, jnp.asarray(tokens))
    drafter, asked = ngram.Ngram(shortest=shortest, longest=longest), Wanted(np.arange(rows), positions, wanted, None)
    after, counts = jax.device_get(jax.jit(lambda state, rows: drafter.draft(None, state, rows, 7))(state, asked))
    for row, position in enumerate(positions):
        text = tokens[table[row]].ravel().tolist()
        drafts = look_up(text[max((position // 8 + 1) * 8 - window, 0) : position + 1], shortest, longest, wanted[row])
        text[position + 1 : position + 1 + len(drafts)] = drafts
        assert (after.tokens[table[row]].ravel().tolist(), counts[row]) == (text, len(drafts))
    assert 0 < np.count_nonzero(counts) < rows


def counted(llm, prompts, params):
    before = llm.stats()
    results = llm.generate(prompts, params)
    after = llm.stats()
    return results, after.draft_tokens - before.draft_tokens, after.accepted_tokens - before.accepted_tokens


@pytest.mark.slow
def test_lookup_in_an_engine_finds_a_shared_prefix(checkpoint):
    llm = tiny.engine(checkpoint("llama"), speculative_config={"method": "ngram", **PINNED}, kernels="xla")
    params, prompt = parity.params(9, allowed_token_ids=[7]), [7] * 9 + tiny.prompts(30)[0] + [7] * 9
    for cached in (0, 32):
        (result,), drafted, accepted = counted(llm, [prompt], params)
        assert (result.num_cached_tokens, drafted > accepted) == (cached, True)
    assert parity.worst_gap(result, Oracle(checkpoint("llama"))) < parity.TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_a_model_that_drafts_for_itself_is_always_right(checkpoint, family, monkeypatch):
    """So its cache is right after pauses of any length, and it draws with the model's own noise."""
    folder = checkpoint(family)
    llm, plain = tiny.engine(folder, speculative_config={"model": folder, **PINNED}), tiny.engine(folder)
    lengths = iter([0, 3, 3, 0, 0, 1, 3, *[0] * 12, 2, 3, *[0] * 6] * 20)
    monkeypatch.setattr(llm._engine.loop.scheduler, "_draft_lengths", lambda rows: [next(lengths)] * len(rows))
    (prefix,) = tiny.prompts(50, seed=1)
    prompts = [[9], [*prefix, 1], *tiny.prompts(140, 16), [*prefix, 2, 3], prefix[:32]]
    params = [parity.params(110, seed=i, temperature=i % 3 * 0.5, top_k=50) for i in range(len(prompts))]
    results, drafted, accepted = counted(llm, prompts, params)
    assert list(map(bits, results)) == list(map(bits, plain.generate(prompts, params)))
    assert drafted == accepted > 50


@pytest.fixture
def picks(monkeypatch):
    """Every row that a drafter picks a token for, as its position, its logits and that token."""
    seen, pick = [], Drafter.pick

    def note(*arrays):
        seen.extend(row[1:] for row in zip(*map(np.array, arrays), strict=True) if row[0] >= 0)

    def noting(self, state, logits, slots, positions, backend):
        tokens = pick(self, state, logits, slots, positions, backend)
        jax.debug.callback(note, slots, positions, logits, tokens, ordered=True)
        return tokens

    monkeypatch.setattr(Drafter, "pick", noting)
    monkeypatch.setattr(lowering, "executable_place", lambda *_: None)  # a patched program can't be kept
    monkeypatch.setattr(Native, "allocate", lambda _, shape, dtype: jnp.full(shape, np.nan, dtype))  # at its worst
    jax.clear_caches()
    yield seen
    jax.clear_caches()


def runs_of(picks, result):
    """Each call's drafts: the text before them, their logits, and themselves."""
    text, runs = result.prompt_token_ids + result.outputs[0].token_ids, []
    for position, logits, token in picks:
        if not runs or len(runs[-1][2]) == 3 or position != len(runs[-1][0] + runs[-1][2]):
            runs.append((text[:position], [], []))
        runs[-1][1].append(logits), runs[-1][2].append(int(token))
    return [run for run in runs if len(run[0]) < len(text) - 8]  # later runs are cut short


SOME_RIGHT = parity.params(40, temperature=2, seed=0)  # the noise decides, and a drafter shares it


@pytest.mark.slow
def test_a_recurrent_draft_model_takes_rejected_drafts_back(checkpoint, picks):
    """Its vocabulary is padded differently too."""
    draft = tiny.write(checkpoint("llama").parent / "narrow", "qwen3_5", vocab_size=288)
    llm = tiny.engine(checkpoint("llama"), speculative_config={"model": draft, **PINNED}, max_num_seqs=1)
    (result,), drafted, accepted = counted(llm, tiny.prompts(20), SOME_RIGHT)
    assert parity.worst_gap(result, Oracle(checkpoint("llama"))) < parity.TOLERANCE
    assert 5 < accepted < drafted - 5
    for text, logits, drafts in runs_of(picks, result):
        np.testing.assert_allclose(logits, Oracle(draft).logits(text + drafts)[len(text) - 1 : -1], atol=1e-4)


@pytest.fixture(scope="module")
def with_head(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("mtp"), "qwen3_5", mtp_num_hidden_layers=1, tie_word_embeddings=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "keys"),
    [
        ({}, {}),
        (
            {"kernels": "xla", "quantization": "int4", "rounding": "nearest", "group_size": 32},
            {"draft_vocab_size": 192},
        ),
    ],
    ids=["native", "int4 and a subset"],
)
def test_the_draft_head_against_the_oracle(with_head, picks, options, keys, monkeypatch):
    """After a prompt in two chunks, after accepted and rejected drafts, and after plain calls."""
    tensors = tiny.load(with_head)
    assert all(np.abs(tensors[name]).mean() > 0.1 for name in tensors if name.startswith("mtp.") and "norm" in name)
    for name, weight in tensors.items() if options else ():
        if "proj" in name and not name.endswith(("_a.weight", "_b.weight")):
            tensors[name] = round_to_int4(weight, 32)
    oracle = Oracle(with_head, tensors)
    llm = tiny.engine(with_head, speculative_config={"method": "mtp", **PINNED, **keys}, max_num_seqs=1, **options)
    lengths = iter([3, 3, 3, 0] * 20)
    monkeypatch.setattr(llm._engine.loop.scheduler, "_draft_lengths", lambda rows: [next(lengths)] * len(rows))
    (result,), drafted, accepted = counted(llm, tiny.prompts(140), SOME_RIGHT)
    assert parity.worst_gap(result, oracle) < parity.TOLERANCE
    assert 2 < accepted < drafted - 2
    runs = runs_of(picks, result)
    assert len(runs) > 5
    for text, logits, drafts in runs:
        expected = oracle.draft_logits(text, drafts[:-1])[:, : keys.get("draft_vocab_size")]
        np.testing.assert_allclose(logits, expected, atol=2e-4)


@pytest.mark.slow
def test_a_4_bit_checkpoint_with_a_16_bit_head_through_a_swap_and_a_sleep(with_head, tmp_path):
    tiny.engine(with_head, quantization="int4").save(tmp_path / "int4")
    llm = tiny.engine(tmp_path / "int4", speculative_config={"method": "qwen3_5_mtp", **PINNED})
    plain, prompts = tiny.engine(tmp_path / "int4"), tiny.prompts(20, 7, 33)
    expected = list(map(bits, plain.generate(prompts, SOME_RIGHT)))
    first = counted(llm, prompts, SOME_RIGHT)
    assert (list(map(bits, first[0])), first[2] > 5) == (expected, True)
    llm.sleep(level=2)
    assert isinstance(llm._engine.weights._draft, weights._Stowed)
    llm.wake_up()
    llm.update_weights(plain.params)
    again = counted(llm, prompts, SOME_RIGHT)
    assert (list(map(bits, again[0])), again[1:]) == (expected, first[1:])
    llm.save(tmp_path / "again")
    tiny.engine(tmp_path / "again", speculative_config={"method": "mtp"})


@pytest.mark.slow
def test_a_draft_model_with_its_own_settings(checkpoint):
    folder = checkpoint("llama")
    keys = {"model": folder, "quantization": "int4", "max_model_len": 30, "draft_sample_method": "greedy"}
    llm = tiny.engine(folder, speculative_config=keys | PINNED, max_num_seqs=1)
    models = llm._engine.weights.models
    assert [each.layers[0].down.weight.format.encoding for each in (models.params, models.draft)] == ["float32", "int4"]
    (result,), drafted, accepted = counted(llm, tiny.prompts(10), parity.params(60))
    assert parity.worst_gap(result, Oracle(folder)) < parity.TOLERANCE
    assert 0 < accepted <= 15
    assert counted(llm, tiny.prompts(30), parity.params(20))[1] == 0
    _, drafted, accepted = counted(llm, tiny.prompts(5), SOME_RIGHT)
    assert accepted < drafted / 10  # with the model's noise, nearly all would be


def test_a_draft_model_does_no_work_at_length_0(checkpoint, monkeypatch):
    monkeypatch.setattr(Native, "allocate", lambda _, shape, dtype: jnp.zeros(shape, dtype))
    folder = checkpoint("llama")
    llm = tiny.engine(
        folder, speculative_config={"model": folder, "num_speculative_tokens_per_batch_size": [[2, 9, 0]]}
    )
    llm.generate(tiny.prompts(20, 30), parity.params())
    assert not any(np.any(array) for array in jax.tree.leaves(llm._engine.runner._state.drafter))
    assert {type(program) for program in llm._engine.runner.compiler.compiled} == {Admit, Prefill, Sample, Decode}


def test_the_tuner_tries_drafting_and_keeps_to_its_ceiling(checkpoint, monkeypatch):
    wanted, pack = [], Speculate.pack
    monkeypatch.setattr(Speculate, "pack", lambda *args: wanted.extend(row.counts for row in args[3]) or pack(*args))
    llm = tiny.engine(checkpoint("llama"), speculative_config={"method": "ngram", "num_speculative_tokens": 2})
    llm.generate([[7] * 100], parity.params(150, allowed_token_ids=[7]))
    stats = llm.stats()
    assert 0 < max(wanted) <= 2
    assert stats.accepted_tokens == stats.draft_tokens == sum(stats.accepted_tokens_per_position) >= stats.drafts > 0


@pytest.mark.slow
def test_the_server_a_job_and_a_command(checkpoint, tmp_path, capsys):
    folder, settings = checkpoint("llama"), {"temperature": 0.8, "seed": 3, "max_tokens": 9}
    config = {"model": str(folder), **PINNED}
    llm, plain = tiny.engine(folder, speculative_config=config), tiny.engine(folder)
    text = plain.generate("hi", SamplingParams(**settings))[0].outputs[0].text
    with contextlib.closing(Served(llm)) as served:
        pieces = served.client.completions.create(model="tiny", prompt="hi", stream=True, **settings)
        assert "".join(piece.choices[0].text for piece in pieces) == text
        metrics = served.get("/metrics")[1].splitlines()
    counts = ("drafts_total 2.0", "draft_tokens_total 6.0", "accepted_tokens_total 6.0")
    for count in (*counts, 'accepted_tokens_per_pos_total{position="2"} 2.0'):
        assert f"headrace:spec_decode_num_{count}" in metrics

    (tmp_path / "in.txt").write_text("one\ntwo\nthree\n")
    for name, engine in (("plain", plain), ("drafts", llm)):
        run_batch(engine, tmp_path / "in.txt", tmp_path / f"{name}.jsonl", SamplingParams(**settings), ordered=True)
    assert (tmp_path / "plain.jsonl").read_text() == (tmp_path / "drafts.jsonl").read_text()
    generated = plain._engine.loop.generated_tokens  # a job may resume without its drafts
    run_batch(plain, tmp_path / "in.txt", tmp_path / "drafts.jsonl", SamplingParams(**settings), ordered=True)
    assert plain._engine.loop.generated_tokens == generated

    flags = [f"--{key}={value}" for key, value in (tiny.OPTIONS | settings).items()]
    capsys.readouterr()
    assert (
        main(["generate", f"--model={folder}", "--prompt=hi", f"--speculative_config={json.dumps(config)}", *flags])
        == 0
    )
    assert capsys.readouterr().out == text + "\n"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"method": "eagle3"}, "'eagle3' is not implemented"),
        ({"method": ["ngram"]}, "is not implemented"),
        ({"num_speculative_tokens": 3}, "needs a method"),
        ({"method": "draft_model"}, "needs a model"),
        ({"method": "ngram", "num_speculative_tokens": 0}, "num_speculative_tokens"),
        ({"method": "ngram", "prompt_lookup_min": 4, "prompt_lookup_max": 2}, "prompt_lookup_min=4 is above"),
        ({"method": "ngram", "quantization": "int4"}, "quantization applies to the method draft_model"),
        ({"method": "mtp", "prompt_lookup_max": 2}, "prompt_lookup_max applies to the method ngram"),
        ({"method": "ngram", "disable_by_batch_size": 8}, "disable_by_batch_size"),
        ({"method": "ngram", "num_speculative_tokens_per_batch_size": [[1, 4, 3], [4, 8, 1]]}, r"\[4, 8, 1\]"),
        ({"method": "ngram", "num_speculative_tokens_per_batch_size": [[1, 4, 16]]}, "from 0 to 15"),
        ({"method": "ngram", "num_speculative_tokens_per_batch_size": [[1, 64, 7]]}, "max_num_batched_tokens to 256"),
        ({"method": "mtp", "draft_vocab_size": 384}, "at most the model's 320"),
        ("ngram", "speculative_config"),
    ],
)
def test_bad_settings_are_refused(with_head, config, message):
    with pytest.raises(OptionError, match=message):
        tiny.engine(with_head, speculative_config=config, max_num_seqs=32)


def test_vllms_short_forms():
    assert SpeculativeConfig(model="ngram", prompt_lookup_max=4).lookup_lengths == (4, 4)
    assert SpeculativeConfig(model="a/b", num_speculative_tokens=99).method == "draft_model"


def test_unfit_checkpoints_are_refused(checkpoint, with_head, tmp_path):
    with pytest.raises(CheckpointError, match="no tensors under 'mtp"):
        tiny.engine(checkpoint("qwen3_5"), speculative_config={"method": "mtp"})
    partial = tiny.write(tmp_path / "partial", "qwen3_5")
    tiny.save(
        partial,
        {name: value for name, value in tiny.load(with_head).items() if name != "mtp.norm.weight"} | tiny.load(partial),
    )
    with pytest.raises(CheckpointError, match=r"lacks the tensor mtp\.norm"):
        tiny.engine(partial, speculative_config={"method": "mtp"})

    small = tiny.write(tmp_path / "small", "llama", vocab_size=258)
    with pytest.raises(CheckpointError, match="another vocabulary: it has 258 ids, and the model 320"):
        tiny.engine(with_head, speculative_config={"model": small})
    other = tiny.write(tmp_path / "other", "llama")
    spec = json.loads((other / "tokenizer.json").read_text())
    spec["model"]["vocab"] |= {"a": 98, "b": 97}
    tiny.write_json(other / "tokenizer.json", spec)
    with pytest.raises(CheckpointError, match="another vocabulary: its id 97 is b'b', and the model's is b'a'"):
        tiny.engine(with_head, speculative_config={"model": other})
    for keys, message in (({"draft_tensor_parallel_size": 2}, "must be 1"), ({"max_model_len": 5000}, "4096")):
        with pytest.raises(OptionError, match=message):
            tiny.engine(with_head, speculative_config={"model": with_head, **keys})
