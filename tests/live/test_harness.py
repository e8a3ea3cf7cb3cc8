"""Real lm-eval, through headrace and through its own `hf` backend."""

import json
import time
import types

import lm_eval
import lora
import pytest
import tiny
from headrace.engine.harness import HeadraceLM
from headrace.scripts.main import main
from lm_eval.tasks import TaskManager
from oracle import Oracle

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


def test_an_adapter_is_scored(checkpoint, tmp_path):
    merged = lora.write(tmp_path, checkpoint("qwen3_5"))
    model = HeadraceLM(str(checkpoint("qwen3_5")), lora_modules={"a": tmp_path}, lora_request="a", **tiny.OPTIONS)
    ((logprob, _),) = model.loglikelihood([types.SimpleNamespace(args=("a", "b"))])
    assert logprob == pytest.approx(Oracle(checkpoint("qwen3_5"), merged)([97, 98])[0, 98], abs=1e-3)


def test_a_thought_that_the_model_opens_is_left_out(llm):
    settings = {"max_gen_toks": 4, "logit_bias": {tiny.THINK: 100}}
    assert HeadraceLM(llm).generate_until([types.SimpleNamespace(args=("hi", settings))]) == [""]


def test_lm_evals_own_flags(checkpoint, tmp_path, capsys):
    (tmp_path / "data.py").write_text(
        "import datasets\n"
        "def make(pretrained, sizes, **_):\n"
        "    return {'test': datasets.Dataset.from_list([{'name': pretrained[-1]}] * sum(sizes))}\n"
    )
    (tmp_path / "task.yaml").write_text(
        "task: code\nunsafe_code: true\ncustom_dataset: !function data.make\ntest_split: test\n"
        "output_type: generate_until\ndoc_to_text: name\ndoc_to_target: name\n"
    )
    command = ["eval", f"--model={checkpoint('qwen3_5')}", "--tasks=code", f"--include_path={tmp_path}"]
    command += [f"--{name}={value}" for name, value in tiny.OPTIONS.items()]
    command += ["--limit=0.1", "--metadata=sizes=[10,20]", "--log_samples", f"--output={tmp_path / 'out.json'}"]
    assert main(command) == 2
    assert "add --confirm_run_unsafe_code" in capsys.readouterr().err
    for settings in ("temperature=0,max_gen_toks=2", '{"temperature": 0, "max_gen_toks": 2}'):
        assert main([*command, "--confirm_run_unsafe_code", f"--gen_kwargs={settings}"]) == 0
        results = json.loads((tmp_path / "out.json").read_text())
        assert (len(results["samples"]["code"]), results["config"]["gen_kwargs"]["max_gen_toks"]) == (3, 2)
        logged = (tmp_path / "out.samples_code.jsonl").read_text().splitlines()
        assert list(map(json.loads, logged)) == results["samples"]["code"]
