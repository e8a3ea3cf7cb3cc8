"""Real lm-eval, through headrace and through its own `hf` backend."""

import json
import time
import types

import lm_eval
import pytest
import tiny
from headrace.engine.harness import HeadraceLM
from headrace.scripts.main import main
from lm_eval.tasks import TaskManager

CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Peru": "Lima",
    "Kenya": "Nairobi",
    "Norway": "Oslo",
    "Egypt": "Cairo",
    "Australia": "Canberra",
    "Turkey": "Ankara",
}
QUESTION = {"doc_to_text": "Q: What is the capital of {{country}}?\nA:", "num_fewshot": 2, "fewshot_split": "test"}
TASKS = {
    "choice": QUESTION | {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"},
    "perplexity": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
    "generation": QUESTION
    | {
        "output_type": "generate_until",
        "doc_to_target": " {{capital}}",
        "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 12, "do_sample": False},
    },
}


def test_the_same_scores_as_the_hf_backend(tmp_path):
    story = " ".join(f"The road from {city} leads out of {country}." for country, city in CAPITALS.items())
    documents = [
        {
            "country": country,
            "capital": city,
            "answer": 1,
            "choices": ["Sydney", city, "Istanbul"],
            "text": story[i * 40 :],
        }
        for i, (country, city) in enumerate(CAPITALS.items())
    ]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, documents)))
    data = {"data_files": {"test": str(tmp_path / "data.jsonl")}, "cache_dir": str(tmp_path / "cache")}
    for name, task in TASKS.items():
        source = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(source | task))

    flags = [f"--tasks={','.join(TASKS)}", f"--include_path={tmp_path}", f"--output={tmp_path / 'ours.json'}"]
    assert main(["eval", *flags, "--dtype=float32", "--max_model_len=65", "--max_num_seqs=8"]) == 0
    ours = json.loads((tmp_path / "ours.json").read_text())
    model = lm_eval.api.registry.get_model("hf")(
        tiny.SMOLLM2, dtype="float32", device="cpu", max_length=64, batch_size=8
    )
    manager, start = TaskManager(include_path=str(tmp_path), include_defaults=False), time.time()
    theirs = lm_eval.simple_evaluate(model, tasks=list(TASKS), task_manager=manager)
    print(f"headrace: {ours['seconds']:.1f} s; hf: {time.time() - start:.1f} s")

    for name in TASKS:
        scores = {key: value for key, value in theirs["results"][name].items() if isinstance(value, float)}
        assert scores
        assert {key: ours["results"][name][key] for key in scores} == pytest.approx(scores, rel=1e-4)
    replies = [[sample["filtered_resps"] for sample in run["samples"]["generation"]] for run in (ours, theirs)]
    assert replies[0] == replies[1]
    logprobs = [
        [r[0] for sample in run["samples"]["choice"] for r in sample["filtered_resps"]] for run in (ours, theirs)
    ]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-3)


def test_a_thought_that_the_model_opens_is_left_out(llm):
    settings = {"max_gen_toks": 4, "logit_bias": {tiny.THINK: 100}}
    assert HeadraceLM(llm).generate_until([types.SimpleNamespace(args=("hi", settings))]) == [""]
