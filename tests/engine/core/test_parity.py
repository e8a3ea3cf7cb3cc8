"""The whole engine against an independent implementation."""

import jax
import jax.numpy as jnp
import numpy as np
import parity
import pytest
import tiny
from headrace.engine.device import hardware
from headrace.model.backends.xla import Xla
from oracle import Oracle, round_to_int4


@pytest.mark.sweep
@pytest.mark.parametrize("kernels", ["auto", "xla"])
@pytest.mark.parametrize("family", ["qwen3_5", "llama", "gemma4", "mixtral"])
def test_every_schedule(checkpoint, family, kernels):
    parity.check_every_schedule(checkpoint(family), Oracle(checkpoint(family)), kernels=kernels)


@pytest.mark.slow
@pytest.mark.parametrize("family", sorted(tiny.CONFIGS.keys() - {"qwen3_5", "llama", "gemma4", "mixtral"}))
def test_family(checkpoint, family):
    parity.check(tiny.engine(checkpoint(family)), Oracle(checkpoint(family)), tiny.prompts(5, 120))


@pytest.mark.slow
def test_chunked_prefill_off(checkpoint):
    llm = tiny.engine(checkpoint("qwen3_5"), enable_chunked_prefill=False, max_model_len=128)
    parity.check(llm, Oracle(checkpoint("qwen3_5")), tiny.prompts(3, 5, 126), parity.params(2))


@pytest.mark.slow
def test_a_gpus_block_size_and_bites(checkpoint, monkeypatch):
    monkeypatch.setattr(hardware, "choose_backend", lambda *_: Xla(gpu=True))
    llm = tiny.engine(checkpoint("qwen3_5"), max_model_len=1024)
    assert llm._engine.limits.block_size == 64
    parity.check(llm, Oracle(checkpoint("qwen3_5")), tiny.prompts(129, 130, 600, 60), parity.params(12))


@pytest.mark.slow
def test_long_recurrence_does_not_drift(checkpoint):
    llm = tiny.engine(checkpoint("qwen3_5"), max_model_len=2048, max_num_seqs=1)
    parity.check(llm, Oracle(checkpoint("qwen3_5")), tiny.prompts(3), parity.params(2000, temperature=1, seed=0))


def test_a_repeated_token(llm, checkpoint):
    parity.check(llm, Oracle(checkpoint("qwen3_5")), [[7] * 128])


@pytest.mark.sweep
@pytest.mark.parametrize("kernels", ["auto", "xla"])
def test_nan_in_unused_cache_changes_nothing(checkpoint, kernels):
    llm, prompts = tiny.engine(checkpoint("qwen3_5"), kernels=kernels), tiny.prompts(1, 5, 19)
    state = llm._engine.runner._state
    poisoned = jax.tree.map(lambda pool: jnp.full_like(pool, jnp.nan), state.cache.layers)
    llm._engine.runner._state = state.replace(cache=state.cache.replace(layers=poisoned))
    parity.check(llm, Oracle(checkpoint("qwen3_5")), prompts)


@pytest.mark.sweep
@pytest.mark.parametrize(("quantization", "dtype"), [(None, "float32"), ("int4", "float32"), ("int4", "auto")])
def test_nan_fails_its_request_alone(tmp_path, quantization, dtype):
    folder = tiny.write(tmp_path, "qwen3_5")
    tensors = tiny.load(folder)
    tensors["model.embed_tokens.weight"][300] = np.nan
    tiny.save(folder, tensors)
    llm, settings = tiny.engine(folder, quantization=quantization, dtype=dtype), parity.params()
    first, good, last = llm.generate([[300, 1], [1, 2, 3], [300]], settings)
    for bad in (first, last):
        assert (bad.outputs[0].finish_reason, bad.outputs[0].token_ids) == ("error", [])
        assert "not finite" in bad.outputs[0].stop_reason
    alone = llm.generate([1, 2, 3], settings)[0].outputs[0]  # in a slot that held NaN
    assert good.outputs[0].token_ids == alone.token_ids
    assert good.outputs[0].cumulative_logprob == pytest.approx(alone.cumulative_logprob, abs=1e-4)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("family", "group_size", "kernels"), [("qwen3_5", None, "auto"), ("llama", 32, "auto"), ("llama", 32, "xla")]
)
def test_int4_equals_the_rounded_dense_model(checkpoint, family, group_size, kernels):
    tensors = tiny.load(checkpoint(family))
    for name, weight in tensors.items():
        if "proj" in name and weight.ndim == 2 and not name.endswith(("_a.weight", "_b.weight")):
            tensors[name] = round_to_int4(weight, group_size or min(weight.shape[1], 128))
    llm = tiny.engine(
        checkpoint(family), quantization="int4", rounding="nearest", group_size=group_size, kernels=kernels
    )
    parity.check(llm, Oracle(checkpoint(family), tensors), tiny.prompts(5, 120))


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["auto", "xla"])
def test_bfloat16_stays_near_the_reference_on_its_own_weights(checkpoint, kernels):
    tensors = tiny.load(checkpoint("qwen3_5"))
    rounded = {name: w.astype(jnp.bfloat16) if w.ndim == 2 else w for name, w in tensors.items()}
    llm, oracle = (
        tiny.engine(checkpoint("qwen3_5"), dtype="bfloat16", kernels=kernels),
        Oracle(checkpoint("qwen3_5"), rounded),
    )
    for result in llm.generate(tiny.prompts(5, 120), parity.params()):
        assert parity.worst_gap(result, oracle) < 0.1  # bfloat16 has 8 bits, and logits reach 4


@pytest.mark.slow
def test_results_do_not_depend_on_steps_per_call(llm, checkpoint, monkeypatch):
    for name in ("CPU_DEFAULTS", "GPU_DEFAULTS"):
        monkeypatch.setattr(hardware, name, getattr(hardware, name)._replace(decode_steps=1))
    settings = parity.params(
        60, temperature=1, seed=1, n=2, stop=["e", "a", "Z"], frequency_penalty=1, ignore_eos=False
    )
    single, several = (e.generate(tiny.prompts(9, 30), settings) for e in (tiny.engine(checkpoint("qwen3_5")), llm))
    summary = lambda results: [  # noqa: E731
        (o.text, o.token_ids, len(o.logprobs), o.finish_reason, o.stop_reason) for r in results for o in r.outputs
    ]
    assert summary(single) == summary(several)
    assert any(isinstance(row[-1], str) for row in summary(single))
