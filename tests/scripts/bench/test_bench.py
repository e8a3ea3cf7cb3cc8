"""The benchmarks run, and their arithmetic is right. Nothing here depends on how long anything takes."""

import json

import numpy as np
import pytest
import tiny
from headrace.checkpoints import load_params
from headrace.model.kernels.native.recording import RecordedLoop
from headrace.scripts.bench import comparison, replay, traffic
from headrace.scripts.bench.card import goals
from headrace.scripts.bench.divergence import mean_kl
from headrace.scripts.bench.traffic import Load, Visit
from headrace.scripts.main import main
from oracle import Oracle, log_softmax
from rounded import represented

pytestmark = pytest.mark.slow

NO_DRAFTS = {"method": "ngram", "num_speculative_tokens_per_batch_size": [[1, 4, 0]]}
SMALL = ["--input_len=14", "--output_len=5"]


@pytest.fixture
def bench(checkpoint, capsys):
    def run(name, *flags, options=tiny.OPTIONS):
        settings = [f"--{key}={value}" for key, value in options.items()]
        assert main(["bench", name, f"--model={checkpoint('qwen3_5')}", "--output_format=json", *settings, *flags]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_latency_and_throughput(bench):
    latency = bench("latency", *SMALL, "--repeats=1", "--profile")
    assert {"device", "jax", "read_gb_per_s", "matmul_tflop_per_s"} <= latency["about"].keys()
    assert latency["profile"][0]["ms"] > 0
    throughput = bench("throughput", *SMALL, "--repeats=1", "--num_prompts=4", "--sampling", "--file_job")
    rates = [f for f in latency["figures"] + throughput["figures"] if f["unit"] == "tokens/s"]
    assert len(rates) == 8
    assert all(f["value"] > 0 and f["floor_share"] > 0 for f in rates)


@pytest.mark.parametrize(
    ("flags", "peer", "least", "most"), [([], "F32", 0, 1e-5), (["--quantization=int4"], "Q4_0", 1e-3, 0.1)]
)
def test_llama_cpp_as_a_peer(bench, checkpoint, flags, peer, least, most):
    pytest.importorskip("llama_cpp", reason="the extra `llama` takes minutes to build")
    flags = [f"--model={checkpoint('llama')}", *flags, "--batch_size=2", "--repeats=1", "--compare"]
    figures = bench("latency", *SMALL, *flags)["figures"]
    assert [each["peers"][f"llama.cpp {peer}"] > 0 for each in figures if each["unit"] == "tokens/s"] == [True] * 3
    assert least <= figures[-1]["peers"][f"llama.cpp {peer}"] < most


def test_any_batched_bench_as_a_peer(bench, checkpoint, tmp_path, capsys):
    """A stand-in notes its arguments, and prints times in that program's table."""
    folder = tmp_path / "a fork" / "build" / "bin"
    folder.mkdir(parents=True)
    table = "|    PP |     TG |    B |   N_KV |   T_PP s | S_PP t/s |   T_TG s | S_TG t/s |      T s |    S t/s |\n"
    for prefill, decode in ((9, 9), (0.5, 2)):
        table += (
            f"|    14 |      4 |    2 |     36 | {prefill:8.3f} |     1.00 | {decode:8.3f} |     1.00 | 1.0 | 1.0 |\n"
        )
    scripts = {
        "llama-batched-bench": f"echo \"$@\" > {tmp_path}/words; echo '{table}' >&2",
        "llama-quantize": 'cp "$1" "$2"',
    }
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o700)
    flags = f"--model={checkpoint('llama')}", "--batch_size=2", "--repeats=1", "--text_tokens=0", "--llama_type=Q4_0"
    figures = bench("latency", *SMALL, *flags, f"--compare={folder}/llama-batched-bench", "--peer_flags=-rtr -fa on")
    speeds = [each["peers"] for each in figures["figures"] if each["unit"] == "tokens/s"]
    assert speeds == [{"a fork Q4_0": speed} for speed in (28 / 0.5, 8 / 2, 10 / 2.5)]
    assert (tmp_path / "words").read_text().endswith("-npp 14 -ntg 4 -npl 2,2 -rtr -fa on\n")
    assert main(["bench", "latency", f"--compare={tmp_path}/words"]) == 2
    assert "is not a program" in capsys.readouterr().err


def test_scaling(bench):
    result = bench("scaling", "--input_len=14", "--output_len=4", "--batch_size=2", "--threads=1", "--threads=2")
    assert [each["name"].split(",")[0] for each in result["figures"]] == ["simulated decoding", "simulated prefill"] * 2
    loops = {each["loop"]: each for each in result["loops"]["decoding"]}
    assert loops["lookup, loop 1"]["runs"] == 1
    assert loops["lookup, loop 1"]["turns"] == 2


def test_a_replay_is_bound_by_turns_by_bandwidth_or_by_serial_work():
    loops = [RecordedLoop("a", 0, 10, np.ones(5), 0), RecordedLoop("b", 1, 17, np.ones(8), 30)]
    loops.append(RecordedLoop("c", 0, 25, np.array([3.0]), 0))
    seconds = replay.replay(loops, replay.Machine(threads=4, bandwidth=10, sharing=0.5))
    assert seconds == {replay.BETWEEN: 2, "a, loop 1": 2.5, "b, loop 2": 3.5, "c, loop 1": 3}


def test_structured(bench):
    figures = bench("structured", "--num_prompts=2", "--output_len=5", "--repeats=1", "--noenable_drafts")["figures"]
    assert figures[1]["value"] == 5  # no reply can fit the schema sooner
    assert all(each["peers"]["no schema"] > 0 for each in figures)


def test_llama_cpp_rounds_the_original_of_a_rounded_model(bench, checkpoint, tmp_path, monkeypatch):
    original, jobs = checkpoint("qwen3_5"), []
    tiny.engine(original, quantization="int4", rounding="nearest").save(tmp_path / "rounded")
    monkeypatch.setattr(comparison, "installed", list)
    monkeypatch.setattr(comparison, "run_peers", lambda _, job: jobs.append(job) or {})
    flags = f"--model={tmp_path / 'rounded'}", f"--original={original}", "--text_tokens=0", "--repeats=1", "--compare"
    bench("latency", *SMALL, *flags)
    assert (jobs[0]["shards"], jobs[0]["llama_types"]) == ([str(original / "model.safetensors")], ["Q4_0"])


def test_a_comparison_gives_each_engines_size_and_kl(bench, checkpoint, tmp_path, monkeypatch):
    """The peer is the oracle at another temperature."""
    oracle, text = Oracle(checkpoint("qwen3_5")), tmp_path / "text.txt"
    text.write_text("The quick brown fox. " * 30)

    def run_peers(_, job):
        kl = mean_kl(job["reference"], job["text"], lambda tokens: oracle.logits(tokens) / 2)
        return {"any": {"warm": {"times": [[1, 2]], "bytes": 5e6, "kl": kl}}}

    monkeypatch.setattr(comparison, "installed", list)
    monkeypatch.setattr(comparison, "run_peers", run_peers)
    flags = "--quantization=int4", "--rounding=nearest", "--repeats=1", "--compare", f"--text={text}"
    figures = {each["name"]: each for each in bench("latency", *SMALL, *flags)["figures"]}
    ids = np.frombuffer(text.read_bytes()[:512], np.uint8).reshape(2, 256)
    rounded = Oracle(checkpoint("qwen3_5"), represented(load_params(checkpoint("qwen3_5"), quantization="int4")))
    p, q, warm = (
        np.array([f(row)[:-1] for row in ids])
        for f in (oracle, rounded, lambda row: log_softmax(oracle.logits(row) / 2))
    )
    found = figures["KL from the original"]
    expected = [(np.exp(p) * (p - each)).sum(-1).mean() for each in (q, warm)]
    assert [found["value"], found["peers"]["warm"]] == pytest.approx(expected, rel=1e-3)
    assert figures["weights"]["peers"] == {"warm": 5}


def test_start(bench):
    figures = bench("start", "--repeats=1", "--num_prompts=2", options=tiny.OPTIONS | {"max_num_seqs": 1})["figures"]
    assert [figure["unit"] for figure in figures] == ["s", "GB", "GB", "GB"]
    assert all(figure["value"] > 0.1 for figure in figures)


def test_lora(bench):
    figures = bench("lora", *SMALL, "--repeats=1", "--batch_size=4", "--adapters=2", "--profile")
    plain, adapted, share = (figure["value"] for figure in figures["figures"][3:])
    assert share == pytest.approx(100 * adapted / plain)
    assert any("low_rank" in str(kernel) for kernel in figures["profile"])


def test_speculation(bench, checkpoint, capsys):
    config = {"model": str(checkpoint("qwen3_5")), "num_speculative_tokens_per_batch_size": [[1, 1, 2]]}
    flags = [f"--speculative_config={json.dumps(config)}", "--output_len=14"]
    figures = {
        f["name"]: f["value"] for f in bench("speculation", *flags, "--prompt=Hello", "--prompt=Why?")["figures"]
    }
    assert (figures["accepted"], figures["mean draft"], figures["replies that are the same"]) == (100, 2, 100)
    figures = {f["name"]: f["value"] for f in bench("speculation", *flags, "--acceptance=0.5")["figures"]}
    length = figures["its draft length"]
    seconds = (figures["checking step"] + length * figures["draft step"]) / 1e3
    assert figures["decoding if 50% were accepted, not measured"] == pytest.approx((2 - 0.5**length) / seconds)
    assert main(["bench", "speculation", "--random_weights", *flags]) == 2
    assert "say nothing about acceptance" in capsys.readouterr().err


def test_kernels(bench):
    names = [figure["name"] for figure in bench("kernels", "--rows=2", options={})["figures"]]
    assert names[:2] == ["12 bfloat16 projections, 2 rows", "12 int4 projections, 2 rows"]
    assert len(names) == 8


def test_serve_in_process(bench):
    figures = bench("serve", *SMALL, "--num_prompts=6", "--request_rate=100")
    assert (figures["completed"], figures["total_output_tokens"]) == (6, 30)


@pytest.mark.parametrize(
    ("knob", "flags", "xs"),
    [
        (
            "rate",
            [*SMALL, "--values=50,100", "--num_prompts=4", f"--speculative_config={json.dumps(NO_DRAFTS)}"],
            [50, 100],
        ),
        ("chunked_prefill", ["--values=80", "--input_len=150", "--output_len=2"], [80, "off"]),
    ],
)
def test_sweeps(bench, tmp_path, knob, flags, xs):
    options = tiny.OPTIONS if knob == "rate" else {"dtype": "float32"}
    points = bench("sweep", f"--knob={knob}", f"--plot={tmp_path / 'a.png'}", *flags, options=options)["points"]
    assert [point["x"] for point in points] == xs
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_the_figures_follow_vllms_definitions():
    visits = [Visit(0, [1, 2], 5, [1, 2, 5], 5), Visit(1, [3], 1, [4], 1), Visit(2, [4], 9, error="refused")]
    figures = traffic.summarise(visits, traffic.parse_goodput(["ttft:2000"]))
    expected = {"duration": 5, "completed": 2, "failed": 1, "request_goodput": 0.2, "output_throughput": 1.2}
    expected |= {"total_token_throughput": 1.8, "mean_ttft_ms": 2000, "mean_tpot_ms": 1000, "mean_e2el_ms": 4000}
    expected |= {"median_itl_ms": 2000, "p99_itl_ms": 2980}
    assert {key: figures[key] for key in expected} == pytest.approx(expected)


def test_arrivals_are_poisson():
    times = [visit.sent for visit in Load(4000, 1, 1).visits(9, 8, seed=0)]
    assert times[-1] == pytest.approx(500)
    short = sum(b - a < 1 / 8 for a, b in zip(times, times[1:], strict=False)) / 4000  # noqa: RUF007
    assert short == pytest.approx(0.632, abs=0.03)  # 1 - 1/e


def test_a_target_is_met_missed_or_unmeasured():
    runs = {
        "bf16": {"figures": [{"name": "decoding, 256 in", "value": 300}, {"name": "decoding, 32768 in", "value": 210}]}
    }
    verdicts = [goals.judge(target, runs) for target in goals.TARGETS]
    assert [(v["value"], v["verdict"]) for v in verdicts if v["verdict"] != "unmeasured"] == [
        (300, "met"),
        (70, "missed"),
    ]
