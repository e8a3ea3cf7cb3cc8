"""What a prompt's images become, before any weight is read."""

import logging
import shutil

import numpy as np
import pytest
import qwen
import seeing
import tiny
from headrace.engine import OptionError, RequestError, SamplingParams
from headrace.engine.common.engine_options import EngineOptions
from headrace.engine.core.opened import open_model
from headrace.engine.core.preparer import Preparer
from headrace.engine.device.tower_plan import CPU_MOST_PIXELS, pixels_for
from headrace.engine.images.processors import make_processor
from headrace.model.config.families import parse_config
from headrace.model.config.vision import parse_vision
from headrace.scripts import flags, serve
from seeing import END, PAD, START, asking, image, prompt, url

A = image(24, 16)
RELEASE = {"patch_size": 16, "size": {"shortest_edge": 65_536, "longest_edge": 16_777_216}}


def preparer(folder, **options):
    return Preparer(open_model(folder, EngineOptions(**options)), 256)


def released(gpu, **changes):
    raw = qwen.CONFIGS["Qwen3.5-4B"]
    return make_processor(
        parse_vision("qwen3_5", raw, parse_config(raw)), RELEASE, pixels_for(76 * 10**9) if gpu else CPU_MOST_PIXELS
    ).changed(changes)


@pytest.mark.parametrize(
    ("size", "resized"),
    [((1, 1), (256, 256)), ((640, 480), (640, 480)), ((336, 368), (320, 384)), ((4032, 3024), (4032, 3008))],
)
def test_qwens_sizes(size, resized):
    assert released(gpu=True).cutting(size).sizes == (resized,)


def test_a_cpu_reduces_a_phones_photo_unless_it_is_told_otherwise():
    assert released(gpu=False).cutting((4032, 3024)).sizes == ((832, 608),)
    assert not released(gpu=False).cutting((640, 480)).reduced
    for changes in ({"max_pixels": 1 << 24}, {"size": {"longest_edge": 1 << 24}}):
        assert released(gpu=False, **changes).cutting((4032, 3024)).sizes == ((4032, 3008),)
    assert released(gpu=False, min_pixels=1_003_520).cutting((1600, 1200)).sizes == ((1152, 864),)
    assert released(gpu=False).config.position_axes == (0, 1, 2) * 10 + (0, 1)


def test_a_small_gpu_has_a_lower_limit():
    assert [pixels_for(gigabytes * 10**9) for gigabytes in (1, 22, 76)] == [CPU_MOST_PIXELS, 1 << 22, 1 << 24]


@pytest.mark.parametrize("options", [{"mm_processor_kwargs": {"max_pixel": 1}}, {"allowed_local_media_path": "absent"}])
def test_a_bad_option_stops_the_start(sighted, options):
    with pytest.raises(OptionError, match=next(iter(options))):
        tiny.engine(sighted("qwen3_5"), **options)


def test_the_log_says_once_that_an_image_was_reduced(sighted, caplog):
    caplog.set_level(logging.INFO, "headrace")
    preparer(sighted("qwen3_5")).prepare(prompt(A, image(200, 100), image(200, 100, 1)), None)
    assert caplog.messages == [
        "An image of 200 x 100 is reduced to 88 x 40, by max_pixels=4096; mm_processor_kwargs changes that"
    ]


def test_positions_on_three_axes(sighted):
    prepared = preparer(sighted("qwen3_5")).prepare(prompt("ab", A, "c"), None)
    assert prepared.tokens == [97, 98, START, *[PAD] * 6, END, 99]
    images = prepared.images
    positions = images.offsets + np.arange(9) + images.shift
    assert positions[:, 2:].tolist() == [[2, 3, 3, 3, 3, 3, 3], [2, 3, 3, 3, 4, 4, 4], [2, 3, 4, 5, 3, 4, 5]]
    assert images.shift == -3


def test_tiles(sighted):
    tokenizer = (own := preparer(sighted("idefics3"))).opened.tokenizer
    tile, fence = "<image>" * 9, "<fake_token_around_image>"
    rows = "".join(f"{fence}<row_{row}_col_1>{tile}\n" for row in (1, 2))
    for changes, expected in (({}, f"{rows}\n"), ({"do_image_splitting": False}, "")):
        tokens = own.prepare({"messages": asking(image(10, 30), "a"), "mm_processor_kwargs": changes}, None).tokens
        assert f"user\n{expected}{fence}<global-img>{tile}{fence}a<|im_end|>" in tokenizer.decode(tokens)


def test_a_template_that_reads_only_parts_gets_text_as_one(sighted):
    assert (
        "user\nhi<|im"
        in preparer(sighted("idefics3")).prepare({"messages": [{"role": "user", "content": "hi"}]}, None).text
    )


def test_every_way_to_give_an_image(sighted, tmp_path):
    A.save(tmp_path / "a.png")
    own, bare = preparer(sighted("qwen3_5"), allowed_local_media_path=tmp_path), {"type": "image", "text": None}
    parts = [
        {"type": "image_url", "image_url": {"url": url(A), "detail": "low"}},
        {"type": "image_url", "image_url": (tmp_path / "a.png").as_uri()},
        {"type": "input_image", "image_url": url(A)},
        {"type": "image", "image": A},
        {"type": "image", "path": tmp_path / "a.png"},
        {"image_pil": A},
    ]
    prompts = [{"messages": [{"role": "user", "content": [part]}]} for part in parts]
    for source in (A, [np.asarray(A)], seeing.saved(A, "BMP"), tmp_path / "a.png"):
        prompts.append({"messages": [{"role": "user", "content": [bare]}], "multi_modal_data": {"image": source}})
    first = own.prepare({"messages": asking(A)}, None)
    prompts.append({"prompt": first.text, "multi_modal_data": {"image": A}, "multi_modal_uuids": {"image": "a"}})
    prompts.append({"prompt_token_ids": first.tokens, "multi_modal_data": {"image": A}})  # already expanded
    for each in (own.prepare(given, None) for given in prompts):
        assert (each.tokens, each.images.marks) == (first.tokens, first.images.marks)


def test_an_image_is_known_by_its_pixels_its_size_and_the_settings(sighted):
    own = preparer(sighted("qwen3_5"))
    pixels = np.asarray(A).copy()
    pixels[3, 3, 0] ^= 1
    prompts = [prompt(A), prompt(pixels), prompt(np.asarray(A).reshape(24, 16, 3))]
    prompts.append(prompt(A) | {"mm_processor_kwargs": {"image_mean": 0.1}})
    assert len({own.prepare(each, None).images.marks[1] for each in prompts}) == 4


def test_a_request_keeps_its_own_copy(sighted):
    own, mine = preparer(sighted("qwen3_5")), A.copy()
    (placed,) = own.prepare(prompt(mine), None).images.images
    mine.paste(0, (0, 0, 24, 16))
    np.testing.assert_array_equal(placed.picture.kept, A)


@pytest.mark.parametrize("role", ["user", "system", "assistant", "tool"])
def test_a_placeholder_that_is_typed_stays_text(sighted, role):
    typed = {"role": role, "content": "<|image_pad|>"}
    for messages, count in (([typed, *asking(A, "<|image_pad|>")], 6), ([typed], 0)):
        tokens = preparer(sighted("qwen3_5")).prepare({"messages": messages}, None).tokens
        assert tokens.count(PAD) == count
        assert b"<|image_pad|>" in bytes(token for token in tokens if token < 256)


def test_a_template_cannot_reach_an_image(sighted):
    template = "{% for p in messages[0].content %}{{ p.text or p | tojson }}{% endfor %}<|image_pad|>"
    prepared = preparer(sighted("qwen3_5"), chat_template=template).prepare({"messages": asking(A)}, None)
    assert prepared.text == '{"type": "image", "index": 0}<|image_pad|>'


def test_qwens_own_template(sighted, qwen_files):
    own = preparer(sighted("qwen3_5"), chat_template=qwen_files / "Qwen3.5-4B.chat_template.jinja")
    messages = asking(A, "or", image(16, 16))
    prepared = own.prepare({"messages": messages, "chat_template_kwargs": {"add_vision_id": True}}, None)
    assert f"Picture 1: {seeing.MARKS}orPicture 2: {seeing.MARKS}" in prepared.text
    assert [len(each.at) for each in prepared.images.images] == [6, 4]
    with pytest.raises(RequestError, match="System message cannot contain images"):
        own.prepare({"messages": [messages[0] | {"role": "system"}, *messages]}, None)
    systems = [{"role": "system", "content": text} for text in ("First.", "Second.")]
    prepared = own.prepare({"messages": [*systems, *messages]}, None)
    assert ("Second." in prepared.text, len(prepared.images.images)) == (True, 2)


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        (prompt(A) | {"prompt": "no place"}, {}, "0 image placeholders and 1 image;"),
        (prompt(A) | {"prompt": seeing.MARKS * 2}, {}, "2 image placeholders and 1 image;"),
        (seeing.MARKS, {}, "1 image placeholder and 0 images"),
        ([START, PAD, PAD, END], {}, "2 image placeholders and 0 images"),
        ({"messages": asking(None)}, {}, "1 image parts have no image"),
        ({"messages": asking(A)}, {"chat_template": tiny.TEMPLATE}, "no place for an image"),
        (prompt(A, b"junk"), {}, "image 2: it is none of"),
        (prompt(image(201, 1)), {}, "at most 200 times"),
        (prompt(*[image(64, 64)] * 5), {}, "maximum context length is 256"),
        (prompt(A, A), {"limit_mm_per_prompt": {"image": {"count": 1}, "video": 0}}, "limit_mm_per_prompt is 1"),
        (prompt(A), {"limit_mm_per_prompt": {"image": 0}}, "turned off"),
        (prompt(A), {"language_model_only": True}, "turned off"),
        (prompt(A), {"mm_processor_kwargs": {"max_pixel": 1}}, "has 'max_pixel', and this model takes only"),
        (prompt(A) | {"mm_processor_kwargs": {"do_resize": False}}, {}, "do_resize=False"),
        (prompt(A) | {"multi_modal_data": {"video": [A]}}, {}, "only 'image' is implemented"),
        ({"messages": [{"role": "user", "content": [{"type": "input_image", "file_id": "f"}]}]}, {}, "file_id"),
        ({"messages": [{"role": "user", "content": "a", "images": [url(A)]}]}, {}, "as image_url parts"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(sighted, given, options, message):
    with pytest.raises(RequestError, match=message):
        preparer(sighted("qwen3_5"), **options).prepare(given, None)


def test_an_image_is_never_truncated(sighted):
    own = preparer(sighted("qwen3_5"))
    assert len(own.prepare(prompt(A), SamplingParams(truncate_prompt_tokens=8)).tokens) == 8
    with pytest.raises(RequestError, match="can't be truncated"):
        own.prepare(prompt(A), SamplingParams(truncate_prompt_tokens=7))


def test_models_that_take_no_images_say_why(checkpoint, sighted, tmp_path):
    shutil.copytree(sighted("qwen3_5"), tmp_path / "m", ignore=shutil.ignore_patterns("preprocessor*"))
    reasons = {checkpoint("gemma3"): "not implemented for Gemma", checkpoint("llama"): "has no vision tower"}
    for folder, message in (reasons | {tmp_path / "m": "lacks preprocessor_config.json"}).items():
        with pytest.raises(RequestError, match=message):
            preparer(folder).prepare({"messages": asking(A)}, None)
        result = {"role": "tool", "content": [{"image": "a.png"}]}
        assert "a.png" in preparer(folder).prepare({"messages": [result]}, None).text


def test_vllms_spellings_of_the_flags():
    def parsed(line):
        values = flags.new_flags()
        serve.define(values)
        flags.parse(values, line.split(), vllm=True)
        return flags.given(values, EngineOptions)

    assert parsed("m --limit-mm-per-prompt image=2,video=0") == {"limit_mm_per_prompt": {"image": 2, "video": 0}}
    assert parsed("m --mm-processor-kwargs.size.longest_edge 9 --allowed-media-domains a b --language-model-only") == {
        "mm_processor_kwargs": {"size": {"longest_edge": 9}},
        "allowed_media_domains": ["a", "b"],
        "language_model_only": True,
    }
