"""Images against transformers, and real SmolVLM through the chat, the server and a job."""

import json
import signal
import subprocess
import sys
import time

import numpy as np
import parity
import pytest
import qwen
import seeing
import torch
import transformers
from headrace.engine import LLM
from headrace.engine.images.processors import make_processor
from headrace.engine.llm import engine_of
from headrace.model.config.families import parse_config
from headrace.model.config.vision import parse_vision
from PIL import Image, ImageDraw
from seeing import SMOLVLM, Seer, asking, image, prompt
from serving import Served
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

ONE_TILE = {"do_image_splitting": False}  # a thirteenth of the work
QUESTION = "What color is the circle?"


def load(name):
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        name, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model.eval()


def reference(folder):
    """As `Seer.of`."""
    model = load(folder)
    is_qwen = "qwen" in model.config.model_type
    processor = (Qwen2VLImageProcessorPil if is_qwen else Idefics3ImageProcessorPil).from_pretrained(folder)

    @torch.no_grad()
    def logprobs(images, tokens):
        ids = torch.tensor([tokens])
        inputs = dict(processor(list(images) if is_qwen else [list(images)], return_tensors="pt")) if images else {}
        if is_qwen and images:
            inputs["mm_token_type_ids"] = (ids == seeing.PAD).int()
        return model(ids, use_cache=False, **inputs).logits[0].log_softmax(-1).numpy()

    return lambda *images: lambda tokens: logprobs(images, tokens)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe", "idefics3"])
def test_the_numpy_towers(sighted, family):
    folder, images = sighted(family), (image(48, 24), image(24, 48))
    runs = [[seeing.START, *[seeing.PAD] * (27 if family == "idefics3" else 18), seeing.END] for _ in images]
    tokens = [1, 2, *runs[0], 3, *runs[1], 4, 5]
    np.testing.assert_allclose(Seer(folder).of(*images)(tokens), reference(folder)(*images)(tokens), atol=1e-4)


def test_a_tiny_qwen_in_every_schedule_with_drafts(sighted):
    drafts = {"method": "ngram", "prompt_lookup_min": 1, "num_speculative_tokens_per_batch_size": [[1, 4, 2]]}
    llm, expected = seeing.small_engine(sighted("qwen3_5"), speculative_config=drafts), reference(sighted("qwen3_5"))
    seeing.check_every_schedule(llm, expected)
    seeing.check(llm, expected, [prompt(image(301, 77), "and", image(5, 9))])  # one is reduced, and one enlarged
    assert 0 < llm.stats().accepted_tokens < llm.stats().draft_tokens


@pytest.mark.parametrize("size", [(640, 480), (1, 1), (336, 1111), (2500, 40)])
def test_qwens_pixels(size):
    raw, picture = qwen.CONFIGS["Qwen3.5-4B"], image(*size)
    settings = {"patch_size": 16, "image_mean": [0.5] * 3, "size": {"shortest_edge": 65_536, "longest_edge": 300_000}}
    ours = make_processor(parse_vision("qwen3_5", raw, parse_config(raw)), settings, 1 << 24)
    (piece,) = ours.pieces(picture, ours.cutting(size))
    theirs = Qwen2VLImageProcessorPil(**settings)(picture, return_tensors="np")["pixel_values"]
    np.testing.assert_array_equal(piece.pixels, theirs.reshape(-1, 3, 2, 256)[:, :, 0].reshape(-1, 768))


def circle(colour):
    picture = Image.new("RGB", (640, 480), "white")
    ImageDraw.Draw(picture).ellipse((170, 90, 470, 390), colour)
    return picture


@pytest.fixture(scope="module")
def smolvlm():
    with LLM(SMOLVLM, dtype="float32", enable_drafts=False, max_num_seqs=1) as llm:
        yield llm


@pytest.fixture(scope="module")
def processor():
    own = transformers.AutoProcessor.from_pretrained(SMOLVLM)
    own.image_processor = Idefics3ImageProcessorPil.from_pretrained(SMOLVLM)
    return own


def their_inputs(processor, picture, **settings):
    parts = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    text = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
    return processor(text=text, images=[picture], return_tensors="pt", **settings)


@pytest.mark.parametrize(
    ("size", "settings"),
    [
        *((size, {}) for size in [(640, 480), (1, 1), (333, 2500), (3000, 7)]),
        ((640, 480), ONE_TILE),
        ((640, 480), {"size": {"longest_edge": 700}}),
        ((640, 480), {"size": {"longest_edge": 300}}),
    ],
    ids=str,
)
def test_smolvlms_tokens_and_pixels(smolvlm, processor, size, settings):
    picture = image(*size)
    theirs = their_inputs(processor, picture, **settings)
    ours = engine_of(smolvlm).preparer.prepare(
        {"messages": asking(picture, QUESTION), "mm_processor_kwargs": settings}, None
    )
    assert ours.tokens == theirs["input_ids"][0].tolist()
    for piece, tile in zip(ours.images.images[0].picture.pieces(), theirs["pixel_values"][0].numpy(), strict=True):
        patches = tile.reshape(3, 32, 16, 32, 16).transpose(1, 3, 0, 2, 4).reshape(32, 32, -1)
        np.testing.assert_array_equal(piece.pixels, patches[*piece.places.T])


def test_smolvlms_logprobs_and_the_openai_client(smolvlm, processor):
    picture, settings = circle("red").resize((640, 300)), {"size": {"longest_edge": 1024}}  # two tiles and the whole
    (result,) = smolvlm.chat(asking(picture, QUESTION), parity.params(8), mm_processor_kwargs=settings)
    pixels = their_inputs(processor, picture, **settings)["pixel_values"]
    with torch.no_grad():
        logits = load(SMOLVLM)(
            torch.tensor([result.prompt_token_ids + result.outputs[0].token_ids]), pixel_values=pixels
        ).logits
    assert parity.worst_gap(result, lambda _: logits[0].log_softmax(-1).numpy()) < parity.TOLERANCE

    served = Served(smolvlm)
    try:
        strip = circle("green").resize((120, 120))
        picture = Image.new("RGB", (480, 120), "white")
        picture.paste(strip, (180, 0))
        parts = [{"type": "image_url", "image_url": {"url": seeing.url(picture)}}, {"type": "text", "text": QUESTION}]
        reply = served.client.chat.completions.create(
            model="tiny", messages=[{"role": "user", "content": parts}], temperature=0, max_tokens=12
        )
        assert "green" in reply.choices[0].message.content.lower()
    finally:
        served.close()


def test_the_chat_and_a_job_that_is_killed(tmp_path):
    colours = ["red", "blue", "green", "yellow", "red", "blue"]
    for index, colour in enumerate(colours):
        circle(colour).resize((640 + index, 480)).save(tmp_path / f"{index}.jpg")
    (tmp_path / "in.csv").write_text("image\n" + "".join(f"{index}.jpg\n" for index in range(len(colours))))
    headrace = [sys.executable, "-m", "headrace.scripts.main"]
    shared = [f"--mm_processor_kwargs={json.dumps(ONE_TILE)}", "--temperature=0", "--max_tokens=12", "--max_num_seqs=1"]
    shared.append("--noenable_drafts")
    chat = [*headrace, "chat", f"--image={tmp_path / '1.jpg'}", f"--prompt={QUESTION}", "--nostdin", *shared]
    assert "blue" in subprocess.check_output(chat, text=True).lower()

    output = tmp_path / "out.jsonl"
    job = [*headrace, "batch", f"--input={tmp_path / 'in.csv'}", f"--output={output}", "--image_column=image"]
    job += [f"--template={QUESTION}", "--ordered", *shared]
    with subprocess.Popen(job) as first:
        while not (output.exists() and output.read_text()):
            assert first.poll() is None
            time.sleep(0.01)
        first.send_signal(signal.SIGKILL)
    assert len(output.read_text().splitlines()) < len(colours)
    subprocess.check_call(job)
    texts = [json.loads(line)["text"].lower() for line in output.read_text().splitlines()]
    assert [colour in text for colour, text in zip(colours, texts, strict=True)] == [True] * len(colours)
