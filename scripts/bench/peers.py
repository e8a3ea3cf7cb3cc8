"""Other engines on a benchmark's work. `python -m ... NAME FILE` reads a job from FILE and leaves the results there.

Only this module imports torch, and it never imports JAX.
"""

import base64
import io
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .divergence import mean_kl

PeerRun = dict[str, Any]
Results = dict[str, Any]  # by the name to show: the `times` of `_time_loads`, and any `bytes` and `kl`


def _time_loads(job: PeerRun, generate: Callable[[list[list[int]], int], object]) -> list[list[float]]:
    """For each load: seconds to the first tokens, and to the last. A load's first run warms up."""

    def seconds(prompts: list[list[int]], tokens: int) -> float:
        start = time.perf_counter()
        generate(prompts, tokens)
        return time.perf_counter() - start

    return [
        [statistics.median([seconds(prompts, tokens) for prompts in runs][1:]) for tokens in (1, job["output_len"])]
        for runs in job["loads"]
    ]


def transformers(job: PeerRun) -> Results:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.set_num_threads(job["threads"])
    gpu = torch.cuda.is_available()
    name = job["model"]
    dtype = getattr(torch, ("bfloat16" if gpu else "float32") if job["dtype"] == "auto" else job["dtype"])
    model: Any
    with torch.device("cuda" if gpu else "cpu"):
        if not job["random_weights"]:
            model = AutoModelForCausalLM.from_pretrained(name, revision=job["revision"], dtype=dtype)
        elif isinstance(name, dict):
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**name), dtype=dtype)
        else:
            config = AutoConfig.from_pretrained(name, revision=job["revision"])
            model = AutoModelForCausalLM.from_config(config, dtype=dtype)

    def generate(prompts: list[list[int]], tokens: int) -> None:
        for ids in torch.tensor(prompts, device=model.device).split(256 if gpu else 64):  # our max_num_seqs
            settings = {"do_sample": False, "min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": 0}
            model.eval().generate(ids, attention_mask=torch.ones_like(ids), **settings).cpu()

    @torch.no_grad()
    def logits(tokens: list[int]) -> Any:
        return model(torch.tensor([tokens], device=model.device)).logits[0].float().cpu().numpy()

    result: dict[str, Any] = {"times": _time_loads(job, generate), "bytes": model.get_memory_footprint()}
    if job["reference"]:
        result["kl"] = mean_kl(job["reference"], job["text"], logits)
    return {"transformers": result}


def transformers_on_images(job: PeerRun) -> dict[str, float]:
    """The median seconds of a run, in batches that its memory holds. The first run warms up."""
    import torch
    from PIL import Image
    from transformers import AutoModelForImageTextToText, AutoProcessor

    gpu = torch.cuda.is_available()
    dtype = job["dtype"] if job["dtype"] in ("bfloat16", "float32") else "bfloat16" if gpu else "float32"
    processor = AutoProcessor.from_pretrained(job["model"], revision=job["revision"])
    model: Any = AutoModelForImageTextToText.from_pretrained(job["model"], revision=job["revision"], dtype=dtype)
    model.to("cuda" if gpu else "cpu")
    parts = [{"type": "image"}, {"type": "text", "text": job["question"]}]
    text = processor.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
    lengths = {"min_new_tokens": job["output_len"], "max_new_tokens": job["output_len"]}
    size = 32 if gpu else 4

    def seconds(urls: list[str]) -> float:
        start = time.perf_counter()
        for first in range(0, len(urls), size):
            files = (io.BytesIO(base64.b64decode(url.partition(",")[2])) for url in urls[first : first + size])
            images = [[Image.open(file)] for file in files]
            inputs = processor(text=[text] * len(images), images=images, return_tensors="pt", **job["processor"])
            model.generate(**inputs.to(model.device), do_sample=False, **lengths).cpu()
        return time.perf_counter() - start

    return {"transformers": statistics.median(list(map(seconds, job["runs"]))[1:])}


def vllm(job: PeerRun) -> Results:
    from vllm import LLM, SamplingParams

    with tempfile.TemporaryDirectory() as folder:
        if built_in := isinstance(job["model"], dict):
            config = job["model"] | {"architectures": ["Qwen3_5ForCausalLM"], "dtype": "bfloat16"}
            Path(folder, "config.json").write_text(json.dumps(config))
        llm = LLM(
            folder if built_in else job["model"],
            revision=job["revision"],
            dtype=job["dtype"],
            max_model_len=job["max_model_len"],
            load_format="dummy" if job["random_weights"] else "auto",
            skip_tokenizer_init=job["random_weights"],
        )

        def generate(prompts: list[list[int]], tokens: int) -> None:
            llm.reset_prefix_cache()
            params = SamplingParams(
                temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=not job["random_weights"]
            )
            llm.generate([{"prompt_token_ids": ids} for ids in prompts], params, use_tqdm=False)

        return {"vllm": {"times": _time_loads(job, generate)}}


def llama_cpp(job: PeerRun) -> Results:
    from . import llama_peer

    return llama_peer.run(job)


def batched_bench(job: PeerRun) -> Results:
    from . import batched_peer

    return batched_peer.run(job)


def torch(job: PeerRun) -> dict[str, list[float]]:
    """Seconds for all the projections, for each number of rows: dense (cuBLAS on a GPU), and on a GPU int4."""
    import torch

    gpu = torch.cuda.is_available()
    place: Any = {"device": "cuda" if gpu else "cpu", "dtype": getattr(torch, job["dtype"])}

    def seconds(products: Callable[[], object]) -> float:
        products()
        if gpu:  # a graph leaves out the cost of launching
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                products()
            products = graph.replay
        times = []
        for _ in range(6):
            start = time.perf_counter()
            products()
            if gpu:
                torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
        return min(times[1:])

    def sweep(weights: list[Any], product: Callable[[Any, Any], object]) -> list[float]:
        def of(rows: int) -> float:
            xs = {inputs: torch.randn(rows, inputs, **place) for _, inputs, _ in job["shapes"]}
            return seconds(lambda: [product(xs[s[1]], w) for s, w in zip(job["shapes"], weights, strict=True)])

        return list(map(of, job["rows"]))

    def packed(outputs: int, inputs: int, group: int) -> tuple[Any, ...]:
        nibbles = torch.randint(0, 256, (outputs, inputs // 2), dtype=torch.uint8, device="cuda")
        return torch._convert_weight_to_int4pack(nibbles, 2), group, torch.rand(inputs // group, outputs, 2, **place)

    results = {"dense": sweep([torch.randn(*s[:2], **place) for s in job["shapes"]], torch.nn.functional.linear)}
    if gpu:
        results["int4"] = sweep([packed(*s) for s in job["shapes"]], lambda x, w: torch._weight_int4pack_mm(x, *w))
    return results


if __name__ == "__main__":
    peers = transformers, transformers_on_images, vllm, llama_cpp, batched_bench, torch
    peer = {each.__name__: each for each in peers}[sys.argv[1]]
    path = Path(sys.argv[2])
    path.write_text(json.dumps(peer(json.loads(path.read_text()))))
