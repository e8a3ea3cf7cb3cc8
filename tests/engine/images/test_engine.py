"""Images in the step, against the NumPy towers, and through the server, batch jobs and the chat."""

import contextlib
import functools
import json
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import ggufs
import jax
import lora
import numpy as np
import openai
import pandas as pd
import parity
import pytest
import seeing
import tiny
from headrace.engine import BatchError, LoRARequest, RequestError, SamplingParams, check_batch, run_batch
from headrace.engine.core import image_queue
from headrace.engine.core.tower_pass import TowerPass
from headrace.engine.device.programs.decode import Decode
from headrace.engine.device.programs.prefill import Prefill
from headrace.engine.images import decoding
from headrace.engine.images.picture import Picture
from headrace.scripts import chat, flags
from headrace.scripts.chat.conversation import Conversation
from headrace.scripts.chat.session import Session
from safetensors.numpy import load_file, save_file
from scripted import bits
from seeing import Seer, asking, check, image, prompt, url
from serving import Served

A, B, WIDE, TALL = image(40, 24), image(40, 24, seed=1), image(64, 56), image(16, 48)
GREEDY = SamplingParams(temperature=0, max_tokens=5, ignore_eos=True, logprobs=0)
on_a_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="only native kernels promise the same bits")


@pytest.fixture(scope="module")
def engine(sighted):
    return seeing.small_engine(sighted("qwen3_5"))


@pytest.fixture
def vlm(engine):
    engine.reset_prefix_cache()
    yield engine
    images = engine._engine.loop.images
    assert (engine.stats().cache_usage, images._jobs, images._held) == (0, {}, {})


@pytest.fixture(scope="module")
def seer(sighted):
    return Seer(sighted("qwen3_5"))


def test_text_loads_and_compiles_nothing_for_images(sighted):
    llm = tiny.engine(sighted("qwen3_5"))
    parity.check(llm, Seer(sighted("qwen3_5")).text, tiny.prompts(20))
    assert llm._engine.loop.images._tower is None
    assert {type(each).__name__ for each in llm._engine.runner.compiler.compiled} == {
        "Admit",
        "Prefill",
        "Sample",
        "Decode",
    }
    assert {Prefill(32), Decode(1)} <= llm._engine.runner.compiler.compiled.keys()


def test_every_schedule(vlm, seer):
    seeing.check_every_schedule(vlm, seer.of)


def test_two_images_of_one_size_share_nothing_after_their_start(vlm, seer):
    before = "x" * 40
    results = [check(vlm, seer.of, [prompt(before, each, "y" * 30)])[0] for each in (A, B, A, A, B)]
    assert [result.num_cached_tokens for result in results] == [0, 0, 32, 80, 32]


def test_an_image_is_encoded_once_for_each_caller(vlm):
    before = vlm.stats().images_encoded
    vlm.generate([prompt("a", A), prompt("b", A.copy(), A)], GREEDY.clone(n=2, temperature=1))
    vlm.generate(prompt("c", seeing.saved(A)), GREEDY)
    assert vlm.stats().images_encoded == before + 1
    vlm.generate(prompt("c", A) | {"cache_salt": "another"}, GREEDY)
    assert vlm.stats().images_encoded == before + 2


def test_with_no_room_to_keep_rows(vlm, seer, monkeypatch):
    monkeypatch.setattr(image_queue, "KEPT_BYTES", 0)
    check(vlm, seer.of, [prompt(*(image(16, 24, seed) for seed in range(start, start + 7))) for start in (0, 3)])


def test_a_later_image_changes_no_earlier_state(vlm):
    results = vlm.generate([prompt(TALL, "and", each) for each in (A, B)], GREEDY, hidden_states=[-1])
    first, second = (result.outputs[0].hidden_states[-1] for result in results)
    np.testing.assert_allclose(first[:18], second[:18], atol=1e-5)
    assert abs(first[18] - second[18]).max() > 0.1


def test_decoding_goes_on_and_keeps_its_own_positions_while_another_image_is_encoded(vlm, seer, monkeypatch):
    release, pieces = threading.Event(), Picture.pieces
    vlm.add_request("first", prompt(TALL), parity.params(150))
    while not vlm.step():
        pass
    monkeypatch.setattr(Picture, "pieces", lambda self: release.wait(60) and pieces(self))
    vlm.add_request("second", prompt(image(64, 64), image(64, 64, 1)), parity.params(2))
    vlm.add_request("text", "later", parity.params(2))
    assert {result.request_id for _ in range(8) for result in vlm.step()} == {"first", "text"}
    release.set()
    for job in vlm._engine.loop.images._jobs.values():
        job.pieces.result()
    results, turns = {}, 0
    while vlm.has_unfinished_requests():
        news = {result.request_id: result for result in vlm.step()}
        turns += "first" in news and any(job.encoding for job in vlm._engine.loop.images._jobs.values())
        results |= news
    assert turns >= 3
    assert parity.worst_gap(results["first"], seer.of(TALL)) < parity.TOLERANCE


def test_a_second_turn(vlm, seer):
    messages = asking(WIDE, "What is it?")
    (first,) = vlm.chat(messages, parity.params(20, allowed_token_ids=list(range(97, 123))))
    messages += [{"role": "assistant", "content": first.outputs[0].text}, *asking("And", TALL)]
    (second,) = vlm.chat(messages, parity.params(20))
    assert second.num_cached_tokens == 64
    assert parity.worst_gap(second, seer.of(WIDE, TALL)) < parity.TOLERANCE


def test_scores_and_embeddings(vlm, seer):
    context = prompt("Is", A, " it")
    tokens = vlm.generate(context, GREEDY)[0].prompt_token_ids
    for score, text in zip(vlm.score(context, [" red", " blue"]), (b" red", b" blue"), strict=True):
        expected = seer.of(A)([*tokens, *text])[len(tokens) - 1 :]
        np.testing.assert_allclose(score.logprob, expected[range(len(text)), list(text)].sum(), atol=1e-3)
    seer.of(A)(tokens)
    expected = seer.text.hidden(tokens)[-1]
    np.testing.assert_allclose(vlm.embed(context)[0].outputs.embedding, expected / np.linalg.norm(expected), atol=1e-4)


def test_a_failure_or_an_abort_ends_only_its_own_request(vlm, monkeypatch):
    pieces = Picture.pieces
    monkeypatch.setattr(Picture, "pieces", lambda self: 1 / 0 if self.size == TALL.size else pieces(self))
    bad, good = (result.outputs[0] for result in vlm.generate([prompt(TALL), prompt(A)], GREEDY))
    assert (bad.finish_reason, "could not be encoded" in bad.stop_reason, good.finish_reason) == (
        "error",
        True,
        "length",
    )
    vlm.add_request("a", prompt(WIDE, B), GREEDY)
    vlm.step()
    vlm.abort("a")
    assert vlm.step()[0].outputs[0].finish_reason == "abort"


def test_a_failure_on_the_device_spares_the_others(vlm, seer, monkeypatch):
    monkeypatch.setattr(TowerPass, "advance", lambda self, budget: 1 / 0)
    bad, good = vlm.generate([prompt(TALL), "only text"], parity.params(20))
    assert bad.outputs[0].finish_reason == "error"
    assert (len(good.outputs[0].token_ids), parity.worst_gap(good, seer.of()) < parity.TOLERANCE) == (20, True)


def test_new_weights_for_the_tower_are_used_and_saved(sighted, tmp_path):
    folder, name = sighted("qwen3_5"), "model.visual.merger.linear_fc2.weight"
    llm, changed = seeing.small_engine(folder), {name: -tiny.load(folder)[name]}
    check(llm, Seer(folder).of, [prompt(A)])
    llm.update_weights(changed, partial=True)
    llm.sleep()
    llm.wake_up()
    check(llm, Seer(folder, tower_tensors=changed).of, [prompt(A)])
    llm.save(tmp_path / "new")
    check(seeing.small_engine(tmp_path / "new"), Seer(folder, tower_tensors=changed).of, [prompt(A)])
    llm.save(tmp_path / "text", text_only=True)
    with pytest.raises(RequestError, match="saved without the vision tower"):
        tiny.engine(tmp_path / "text").generate(prompt(A))
    llm.update_weights({name: changed[name].T}, partial=True)
    with pytest.raises(RequestError, match=r"has shape \[192, 64\].*update_weights"):
        llm.generate(prompt(A))


# Every way in


def test_the_server(vlm, tmp_path):
    expected = vlm.chat(asking(A, "hi"), GREEDY)[0]
    served, settings = Served(vlm), {"model": "tiny", "temperature": 0, "extra_body": {"ignore_eos": True}}

    def ask(address):
        content = [{"type": "image_url", "image_url": {"url": address}}, {"type": "text", "text": "hi"}]
        messages = [{"role": "user", "content": content}]
        return served.client.chat.completions.create(messages=messages, max_tokens=5, logprobs=True, **settings)

    try:
        reply = ask(url(A))
        assert reply.usage.prompt_tokens == len(expected.prompt_token_ids)
        total = sum(entry.logprob for entry in reply.choices[0].logprobs.content)
        assert total == pytest.approx(expected.outputs[0].cumulative_logprob, abs=1e-4)
        content = [{"type": "input_image", "image_url": url(A), "detail": "auto"}, {"type": "input_text", "text": "hi"}]
        items = served.client.responses.create(
            input=[{"role": "user", "content": content}], max_output_tokens=5, **settings
        )
        assert (items.usage.input_tokens, items.output_text) == (reply.usage.prompt_tokens, expected.outputs[0].text)
        A.save(tmp_path / "a.png")
        for address in (
            (tmp_path / "a.png").as_uri(),
            str(tmp_path / "a.png"),
            f"http://127.0.0.1:{served.port}/",
            url(b"a"),
        ):
            with pytest.raises(openai.BadRequestError, match="image 1: "):
                ask(address)
        served.server._service.image_room -= 1 << 30
        with pytest.raises(openai.RateLimitError):
            ask(url(A))
        assert served.server._service.image_room == 0
    finally:
        served.close()


def test_text_is_served_while_images_are_slow_to_read(vlm, monkeypatch):
    served, release = Served(vlm), threading.Event()
    monkeypatch.setattr(decoding, "_upright", lambda image: release.wait(60) and image)
    ask = functools.partial(served.client.chat.completions.create, model="tiny", max_tokens=1)
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url(A)}}]}]
    try:
        with ThreadPoolExecutor(8) as clients:
            replies = [clients.submit(ask, messages=messages) for _ in range(8)]
            time.sleep(0.3)
            assert ask(messages=asking("hi")).usage.completion_tokens == 1
            assert not any(reply.done() for reply in replies)
            release.set()
            assert [reply.result().usage.completion_tokens for reply in replies] == [1] * 8
    finally:
        served.close()


def job(llm, input, output=None, **options):
    options = {"image_column": "image", "template": "Describe it."} | options
    summary = run_batch(llm, input, output, GREEDY, ordered=bool(output), **options)
    return summary.results or [json.loads(line) for line in output.read_text().splitlines()]


def test_a_job_takes_images_in_every_form(vlm, tmp_path):
    expected = job(
        vlm,
        [{"messages": [{"role": "user", "content": [{"image_url": url(A)}, "Describe it."]}]}],
        image_column=None,
        template=None,
    )[0]["logprobs"]
    (tmp_path / "in").mkdir()
    A.save(tmp_path / "in" / "a b.png")
    cells = ["in/a b.png", " in\\a b.png ", "['in/a b.png']", (tmp_path / "in" / "a b.png").as_uri(), url(A)]
    A.save(tmp_path / "caf\u00e9.png")
    A.save(tmp_path / "the\u0301.png")
    cells += ["cafe\u0301.png", "th\u00e9.png"]
    pd.DataFrame({"Image": cells}).to_csv(tmp_path / "a.csv", index=False)
    stored = {"bytes": seeing.saved(A), "path": "a.png"}
    for name, cell in {"struct": stored, "list": [stored], "bytes": stored["bytes"]}.items():
        pd.DataFrame({"image": [cell]}).to_parquet(tmp_path / f"{name}.parquet")
    rows = [{"image": each} for each in (A, np.asarray(A), stored, tmp_path / "in" / "a b.png")]
    for input in (tmp_path / "a.csv", *sorted(tmp_path.glob("*.parquet")), rows, pd.DataFrame(rows)):
        for result in job(vlm, input):
            assert result["logprobs"] == expected
            assert len(json.dumps(result.get("image"))) < 200
    assert job(vlm, tmp_path / "struct.parquet")[0]["image"] == "a.png"
    conversations = [[{"from": "human", "value": "Describe it."}], asking(None, "Describe it.")]
    for result in job(vlm, [{"messages": each, "image": [A]} for each in conversations], template=None):
        assert result["logprobs"] == expected


def test_a_bad_image_fails_its_line_alone_and_a_changed_one_stops_the_resume(vlm, sighted, tmp_path):
    input, output = tmp_path / "in.csv", tmp_path / "out.jsonl"
    input.write_text("id,image\n1,a.png\n2,missing.png\n3,in.csv\n4,\n5,b.png\n")
    A.save(tmp_path / "a.png")
    B.save(tmp_path / "b.png")
    results = job(vlm, input, output)
    errors = [result["error"]["message"] for result in results if result.get("error")]
    assert [each in error for each, error in zip(("No such", "none of JPEG", "is empty"), errors, strict=True)] == [
        True
    ] * 3
    assert len(check_batch(sighted("qwen3_5"), input, image_column="image", template="a")) == 3
    output.write_text("".join(output.read_text().splitlines(keepends=True)[:2]))
    B.save(tmp_path / "missing.png")
    assert job(vlm, input, output) == results
    B.save(tmp_path / "a.png")
    with pytest.raises(BatchError, match=r"line 2 .* or its images"):
        job(vlm, input, output)
    A.save(tmp_path / "a.png")
    assert job(vlm, input, output, retry_failed=True)[1]["logprobs"] == results[4]["logprobs"]
    with pytest.raises(BatchError, match="their settings"):
        job(tiny.engine(sighted("qwen3_5"), mm_processor_kwargs={"min_pixels": 512}), input, output)


def test_only_a_job_with_images_needs_the_same_limit_on_their_size(vlm, tmp_path, monkeypatch):
    A.save(tmp_path / "a.png")
    carried = [{"role": "user", "content": [{"image_url": "file:///elsewhere/b.png"}]}]
    (tmp_path / "in.jsonl").write_text(json.dumps({"image": "a.png", "name": "a", "earlier": carried}))
    images = functools.partial(job, vlm, tmp_path / "in.jsonl", tmp_path / "images.jsonl")
    text = functools.partial(
        job, vlm, tmp_path / "in.jsonl", tmp_path / "text.jsonl", image_column=None, template="{name}"
    )
    images()
    before = text()
    B.save(tmp_path / "a.png")
    with pytest.raises(BatchError, match="or its images"):
        images()
    A.save(tmp_path / "a.png")
    monkeypatch.setattr(vlm._engine.tower, "planned", vlm._engine.tower.planned._replace(most_patches=1 << 20))
    assert text() == before
    with pytest.raises(BatchError, match="the largest image was"):
        images()


def test_lines_whose_images_would_be_lost_are_refused(sighted):
    (result,) = check_batch(sighted("qwen3_5"), [{"prompt": "a", "multi_modal_data": {"image": url(A)}}])
    assert "use image_column" in result["error"]["message"]
    (result,) = check_batch(sighted("qwen3_5"), [{"image": "a\0.png"}], image_column="image", template="a")
    assert "is not a path" in result["error"]["message"]


def test_a_path_that_could_be_two_files_is_refused(sighted, tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "in.csv").write_text("image\na.png\n")
    A.save(tmp_path / "a.png")
    monkeypatch.chdir(tmp_path)
    assert check_batch(sighted("qwen3_5"), "data/in.csv", image_column="image", template="a") == []
    B.save(tmp_path / "data" / "a.png")
    (result,) = check_batch(sighted("qwen3_5"), "data/in.csv", image_column="image", template="a")
    assert "could be" in result["error"]["message"]
    with pytest.raises(RequestError, match="no vision tower"):
        check_batch(sighted("qwen3_5") / "text", "data/in.csv", image_column="image", template="a")


def test_the_chat(vlm, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    A.save("a b.png")
    values = flags.new_flags()
    chat.define(values)
    flags.parse(values, ["--max_tokens=2", '--logit_bias={"65": 100}', "--output_format=json"])
    lines = [
        "one",
        "/image 'a b.png'",
        "/image missing",
        "two",
        "/save c",
        "/image a b.png",
        "/clear",
        "three",
        "/load c",
    ]
    Session(vlm, values, Conversation(), [url(TALL)]).converse(iter([*lines, "/image c", "four", None]).__next__)
    captured = capsys.readouterr()
    counts = [json.loads(line)["prompt_token_ids"].count(seeing.PAD) for line in captured.out.splitlines()]
    assert (counts, captured.err.count("error:")) == ([12, 27, 0, 27], 2)


# Engines that compile programs of their own


@pytest.mark.slow
def test_smolvlm_and_its_files(sighted, tmp_path):
    folder, square, wide = sighted("idefics3"), image(48, 48), image(48, 24)
    llm, seer = tiny.engine(folder), Seer(folder)
    for before, cached in (("a", 0), ("a", 112), ("b" * 70, 0)):
        (result,) = llm.chat(asking(before, square, "and", wide), parity.params())
        assert (parity.worst_gap(result, seer.of(square, wide)) < parity.TOLERANCE, result.num_cached_tokens) == (
            True,
            cached,
        )
    context = {"prompt": "<image><image>a", "multi_modal_data": {"image": [square, wide]}}
    (result,) = llm.generate(context, GREEDY.clone(max_tokens=1, allowed_token_ids=[ord("b")]))
    assert llm.score(context, ["b"])[0].logprob == pytest.approx(result.outputs[0].cumulative_logprob, abs=1e-4)
    llm.save(tmp_path / "export", format="safetensors")
    assert tiny.load(tmp_path / "export").keys() == tiny.load(folder).keys()
    model, (keys, tensors) = seeing.gguf_contents(folder)
    swapped = {
        name.replace("up", "UP").replace("down", "up").replace("UP", "down"): each for name, each in tensors.items()
    }
    ggufs.write(tmp_path / "mmproj-model-f16.gguf", keys, swapped)  # as older converters named them
    (result,) = tiny.engine(ggufs.write(tmp_path / "m.gguf", *model)).chat(asking(wide), parity.params())
    assert parity.worst_gap(result, seer.of(wide)) < parity.TOLERANCE


def test_the_mmproj_file_beside_a_gguf_model(sighted, seer, tmp_path):
    model, projector = seeing.gguf_contents(sighted("qwen3_5"))
    path = ggufs.write(tmp_path / "Tiny-4B-Q4_K_M.gguf", *model)
    with pytest.raises(RequestError, match="no mmproj file beside it"):
        tiny.engine(path).generate(prompt(A))
    ggufs.write(
        tmp_path / "mmproj-Other-4B-F16.gguf", projector[0], {name: -each for name, each in projector[1].items()}
    )
    with pytest.raises(RequestError, match="belong to another model"):
        tiny.engine(path).generate(prompt(A))
    shutil.copy(tmp_path / "mmproj-Other-4B-F16.gguf", tmp_path / "mmproj-F16.gguf")
    ggufs.write(tmp_path / "Tiny-4B.mmproj-f32.gguf", *projector)
    check(seeing.small_engine(path), seer.of, [prompt("a", A, TALL)])


@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_a_mixture_split_over_two_devices(sighted):
    folder = sighted("qwen3_5_moe")
    check(tiny.engine(folder, tensor_parallel_size=2), Seer(folder).of, [prompt("a" * 70, A, TALL, "b")])


@pytest.mark.slow
@on_a_cpu
def test_each_request_has_the_bits_that_it_has_alone(tmp_path):
    """With int4, a rounded tower, an adapter, the draft head, `n` and preemption."""
    folder = seeing.write(tmp_path / "model", "qwen3_5", mtp_num_hidden_layers=1)
    lora.write(tmp_path / "text", folder / "text", prefix="model.language_model.")
    shared = {"dtype": "auto", "quantization": "int4", "rounding": "nearest", "enable_lora": True}
    prompts = [prompt("a" * 20, A, "b"), prompt(WIDE, TALL), "only text" * 8, prompt("a" * 20, B, "b")]
    params = [parity.params(70, temperature=1, seed=i, allowed_token_ids=[7, 8], n=1 + (i == 0)) for i in range(4)]
    adapters = [None, LoRARequest("a", 1, tmp_path / "text")] * 2
    single = tiny.engine(folder, max_num_seqs=1, enable_prefix_caching=False, **shared)
    alone = single.generate(prompts, params, lora_request=adapters)
    drafts = {"method": "mtp", "num_speculative_tokens_per_batch_size": [[1, 4, 2]]}
    memory = 22 * 2 * single._engine.layout.page_bytes + 10 * single._engine.layout.slot_bytes
    llm = tiny.engine(folder, speculative_config=drafts, kv_cache_memory_bytes=memory, **shared)
    assert list(map(bits, llm.generate(prompts, params, lora_request=adapters))) == list(map(bits, alone))
    assert 0 < llm.stats().accepted_tokens < llm.stats().draft_tokens
    assert llm.stats().preemptions > 0

    tensors = load_file(tmp_path / "text" / "adapter_model.safetensors")
    for value in (0, 1):  # training on text leaves B at 0
        convolution = "base_model.model.model.visual.patch_embed.proj"
        tensors[f"{convolution}.lora_A.weight"] = np.ones((3, 3, 2, 4, 4), np.float32)
        tensors[f"{convolution}.lora_B.weight"] = np.zeros((48, 3, 1, 1, 1), np.float32)
        tensors["base_model.model.model.visual.blocks.0.attn.proj.lora_B.weight"] = np.full((48, 3), value, np.float32)
        save_file(tensors, tmp_path / "text" / "adapter_model.safetensors")
        with pytest.raises(RequestError, match="changes the vision tower") if value else contextlib.nullcontext():
            assert bits(single.generate(prompts[1], params[1], lora_request=adapters[1])[0]) == bits(alone[1])
