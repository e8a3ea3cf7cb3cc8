"""`bench card`: one whole rehearsal in real child processes, and its decisions with those stood in for."""

import json
import subprocess
import sys
from pathlib import Path

import faults
import jax
import pytest
from headrace.engine.device import tunings
from headrace.model.backends import card_checks, cards
from headrace.model.backends.verdicts import Verdict
from headrace.model.base import child
from headrace.model.base.child import Ending
from headrace.model.kernels.pallas import Card
from headrace.model.kernels.pallas.tuning import Tuning
from headrace.scripts.bench.card import choices, journal, loads, trials
from headrace.scripts.bench.card.stages import Survey
from headrace.scripts.main import main

pytestmark = pytest.mark.slow


def events(folder, kind="end"):
    listed = map(json.loads, (folder / "events.jsonl").read_text().splitlines())
    return [event for event in listed if event["event"] == kind]


def test_the_rehearsal_goes_on_after_a_timeout_an_abort_and_a_lack_of_memory(tmp_path, monkeypatch, capsys):
    if jax.__version_info__ < (0, 12):
        pytest.skip("the interpreter needs JAX 0.12")
    faults.plant(monkeypatch, "add_norm", faults.compiles_for_ever)
    faults.plant(monkeypatch, "attention", faults.lacks_memory)
    faults.plant(monkeypatch, "delta_scan", faults.aborts)
    job = Survey._job
    monkeypatch.setattr(  # only one deadline is short
        Survey, "_job", lambda self, name, call, s, **k: job(self, name, call, 1 if "add_norm" in name else s, **k)
    )
    command = ["bench", "card", "--rehearse", f"--output={tmp_path}", "--budget=3000"]
    assert main(command) == 1

    ended = events(tmp_path)
    failed = {event["item"]: event["how"] for event in ended if event["how"] != "returned"}
    assert failed == {"add_norm: planted": "timed out", "attention: planted": "lost", "delta_scan: planted": "crashed"}
    by_chance = "checks of the tuning", "tuned speed"
    stages = [stage for stage in dict.fromkeys(event["stage"] for event in ended) if stage not in by_chance]
    assert stages == [
        "machine",
        "checks",
        "checks again",
        "parity",
        "speed",
        "parity with drafts",
        "speculation",
        "images",
        "tuning",
        "loops",
        "mma",
        "profile",
    ]
    tuning = {event["item"]: event["value"] for event in ended if event["stage"] == "tuning"}
    assert all(0 < loss["kl"] < 1e-3 for loss in tuning.pop(trials.HEAD_LOSS))
    assert all(trial["microseconds"] > 0 for each in tuning.values() for trial in each)
    report = (tmp_path / "report.md").read_text()
    assert capsys.readouterr().out.strip() == report.strip()
    for expected in (
        "It crashed (Aborted)",
        "It did not end within",
        "MemoryError",
        "passed: int4_matmul, delta_step.",
    ):
        assert expected in report
    for heading in (
        "logprobs against XLA's",
        "## The vision tower",
        "## Loops",
        "## The 8-bit head",
        "## Speed: flood",
        "70% were accepted",
        "## Time by kernel",
    ):
        assert heading in report
    assert "faults.py" in (tmp_path / "logs" / "checks-delta_scan-planted.log").read_text()
    assert tunings.read(tmp_path / "tuning.json", "cpu") == tunings.installed("cpu", tmp_path / "work" / "headrace")

    assert main([*command, "--resume"]) == 1
    again = {event["item"] for event in events(tmp_path)[len(ended) :]}
    assert again == {"machine", "small sum", "add_norm: planted", "attention: planted"}
    kept = {path.name.split("-")[0] for path in (tmp_path / "work" / "headrace" / "kernels").iterdir()}
    assert kept & {"add_norm", "attention", "delta_scan"} == {"delta_scan"}


def test_with_no_card_it_says_so_and_opens_no_device_itself(tmp_path):
    script = """
import sys
from headrace.scripts.main import main
status = main(["bench", "card", "--output=" + sys.argv[1]])
import jax
assert jax.config.values["jax_platforms"] == "cpu"
sys.exit(status)
"""
    if cards.platform_obstacle(jax.devices()[0]) is None:
        pytest.skip("there is a card")
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True, check=False)
    assert (done.returncode, "--rehearse` needs no card" in done.stderr) == (2, True)


AGREES = {"backend": "", "mean_gap": 0.01, "worst_gap": 0.1}
DIFFERS = AGREES | {"mean_gap": 0.5}


@pytest.fixture
def staged(monkeypatch, tmp_path):
    """Runs the real stages on Qwen3.5-4B's shape. `answer(stage, job)` may end an item otherwise than well."""
    facts = {name: value for name, value in Card()._asdict().items() if name != "tuning"}
    machine = {"site": ["H100", "13", 0], "card": facts, "memory": 70 << 30, "about": {"device": "H100"}}
    figures = [{"name": "decoding, 256 in", "value": 300, "unit": "tokens/s"}]
    benchmark = {"about": {"backend": ""}, "figures": figures, "programs_added": 0, "reply": [1], "profile": []}

    def usual(stage, job):
        if stage == "machine":
            return machine if job.name == "machine" else True
        if stage == "loops":
            milliseconds = 1 if job.name == "graph" else 2
            return AGREES | {"loops": job.name, "greedy_ms": milliseconds, "sampled_ms": 2, "greedy_in_launch": 0}
        values = {
            "parity": AGREES,
            "images": {"tower_error": 0.01, "patches": 1200, "ms": 9},
            "tuning": [],
            "speed": benchmark,
            "tuned": benchmark,
            "speculation": benchmark,
            "profile": benchmark,
        }
        return values.get(stage.split()[0], Verdict(None, 0.001))

    def run(*flags, answer=lambda stage, job: None, command=("card", f"--output={tmp_path / 'out'}")):
        def run_all(jobs, at_once):
            for job in jobs:
                stage = noted[-1]["stage"]
                run.jobs.append((stage, job))
                yield job, answer(stage, job) or Ending("returned", usual(stage, job))

        monkeypatch.setattr(child, "run_all", run_all)
        run.jobs = []
        return main(["bench", *command, *flags])

    noted, note = [], journal.EventLog.note
    monkeypatch.setattr(journal.EventLog, "note", lambda self, event, **k: noted.append(k) or note(self, event, **k))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    run.report = lambda: (tmp_path / "out" / "report.md").read_text()
    run.installed = lambda: tunings.installed("H100", tmp_path / "headrace")
    run.stages = lambda: {stage for stage, _ in run.jobs}
    return run


def test_the_fastest_loops_are_measured_and_installed(staged):
    assert staged() == 0
    assert staged.installed() == Tuning(card="H100", loops="graph")
    assert "| one request, bf16, decoding | 300 | 280 | tokens/s | met |" in staged.report()
    timed = {}
    for stage, job in staged.jobs:
        if "speed" in stage:
            (path,) = (flag.removeprefix("--tuning=") for flag in job.call.args[0] if flag.startswith("--tuning="))
            timed[stage] = tunings.read(Path(path), "H100").loops
    assert timed == {"speed": "fixed", "tuned speed": "graph"}


def test_a_tower_that_differs_is_a_failure(staged):
    differs = Ending("returned", {"tower_error": 0.2, "patches": 1200, "ms": 9})
    assert staged(answer=lambda stage, _: differs if stage == "images" else None) == 1
    assert "It gave rows that differ from XLA's" in staged.report()


def test_a_run_that_ends_while_tuning_has_its_speeds(staged):
    assert staged("--budget=100", answer=lambda stage, _: Ending("timed out") if stage == "tuning" else None) == 1
    assert "budget ran out in the stage tuning" in staged.report()
    assert "## Speed: int4" in staged.report()


@pytest.mark.parametrize("how", ["lost", "timed out"])
def test_a_check_that_lacked_memory_or_time_is_tried_alone_and_on_resuming(staged, how, monkeypatch):
    monkeypatch.setattr("headrace.engine.device.cores.usable_cores", lambda: 8)
    name = "attention: prompts"
    assert staged(answer=lambda _, job: Ending(how, problem="failed") if job.name == name else None) == 1
    assert [job.deadline for _, job in staged.jobs if job.name == name] == [card_checks.DEADLINE] * 2
    assert "passed: int4_matmul, add_norm, delta_step, delta_scan." in staged.report()
    assert staged("--resume") == 0
    assert "passed: int4_matmul, add_norm, delta_step, delta_scan, attention." in staged.report()


def test_parity_that_times_out_blames_nothing(staged, tmp_path):
    assert staged(answer=lambda stage, _: Ending("timed out", problem="timed out") if stage == "parity" else None) == 1
    assert staged.stages() == {"machine", "checks", "parity", "images", "mma"}
    assert tunings.read(tmp_path / "out" / "tuning.json", "H100").loops == "fixed"
    assert staged("--resume") == 0


@pytest.mark.parametrize(("microseconds", "kl", "used"), [(6, 4e-4, True), (9.9, 4e-4, False), (6, 2e-3, False)])
def test_the_head_gets_8_bits_if_that_is_faster_and_loses_little(staged, microseconds, kl, used):
    def answer(stage, job):
        if job.name == trials.HEAD_LOSS:
            return Ending("returned", [{"kl": kl}])
        if stage == "tuning" and job.name.startswith("248320x"):
            return Ending("returned", [trial(8, microseconds, 1, True), trial(8, 10)])

    assert staged(answer=answer) == 0
    assert staged.installed().int8_head == used
    assert f"| {kl:.1e} |" in staged.report()


def test_drafts_are_not_timed_if_they_differ_from_xla(staged):
    assert staged(answer=lambda stage, job: Ending("returned", DIFFERS) if "drafts" in stage else None) == 1
    assert {"speed", "speculation"} & staged.stages() == {"speed"}


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ({16: (10, 11, 12), 64: (40, 35, 33), 256: (160, 120, 100)}, {"lazy_records": 8, "fewest_lazy_rows": 64}),
        ({16: (10, 9, 9), 256: (160, 120, 119)}, {"lazy_records": 4, "fewest_lazy_rows": 16}),
        ({16: (10, 11, 12), 256: (100, 120, 130)}, {"lazy_records": 0}),
        ({16: (10, 11, 12), 256: (100,)}, {}),
    ],
)
def test_records_are_kept_where_they_save_time(times, expected):
    timed = [
        {"rows": rows, "fields": {"lazy_records": count}, "microseconds": time}
        for rows, each in times.items()
        for count, time in zip((0, 4, 8), each, strict=False)
    ]
    assert choices.records(timed, Tuning()) == expected


def test_only_and_noinstall(staged):
    assert staged("--only=tuning", "--noinstall") == 0
    assert (staged.stages(), staged.installed()) == ({"machine", "checks", "parity", "tuning", "loops"}, None)


def test_no_speed_is_reported_for_a_model_that_differs_from_xla(staged):
    assert staged(answer=lambda stage, job: Ending("returned", DIFFERS) if "parity" in stage else None) == 1
    assert not staged.stages() & {"tuning", "loops", "speed", "profile"}
    assert ("No speed is reported" in staged.report(), staged.installed()) == (True, None)


def test_a_kernel_that_is_wrong_only_in_a_whole_model_is_found_and_left_out(staged, tmp_path):
    def answer(stage, job):
        if "parity" in stage and "attention" not in job.call.args[1]["disabled_kernels"]:
            return Ending("returned", DIFFERS)

    assert staged(answer=answer) == 1
    for job in (job for stage, job in staged.jobs if stage == "speed"):
        disabled = [flag.partition("=")[2] for flag in job.call.args[0] if "disabled" in flag]
        assert disabled == ["attention", "experts"]  # the model has no use for the second
    assert "## Speed: bf16" in staged.report()
    remembered = [path.read_bytes() for path in (tmp_path / "headrace" / "kernels").glob("attention-*")]
    assert {b"wrong in a whole model" in content for content in remembered} == {True}


def test_a_tuning_that_fails_its_check_is_not_used(staged):
    def answer(stage, job):
        if (stage, job.name) == ("tuning", "delta_step"):
            timed = [{"rows": 1, "fields": {"most_spread_delta_rows": n}, "microseconds": 1 + n} for n in (0, 1)]
            return Ending("returned", timed)
        return Ending("crashed", problem="crashed") if stage == "checks of the tuning" else None

    assert staged(answer=answer) == 1
    assert "checks of the tuning" in staged.stages()
    assert staged.installed().most_spread_delta_rows == Tuning().most_spread_delta_rows


def test_it_stops_when_the_card_no_longer_answers(staged):
    assert (
        staged(answer=lambda _, job: Ending("hung", problem="hung") if job.name in ("cold", "small sum") else None) == 1
    )
    assert [job.name for _, job in staged.jobs][-2:] == ["cold", "small sum"]
    assert "no longer answers" in staged.report()


def test_an_item_that_the_budget_cuts_is_no_failure_and_is_resumed(staged, tmp_path):
    assert staged("--budget=200", answer=lambda _, job: Ending("timed out") if job.name == "bf16" else None) == 1
    assert all(job.deadline < 200 for _, job in staged.jobs)
    assert ("budget ran out" in staged.report(), "## Failures" in staged.report()) == (True, False)
    with (tmp_path / "out" / "events.jsonl").open("a") as file:
        file.write('{"event": "en')
    assert staged("--resume") == 0
    assert [job.name for _, job in staged.jobs][:3] == ["machine", "bf16", "flood"]
    assert "## Speed: cold" in staged.report()


def test_what_is_refused(staged, tmp_path, monkeypatch, capsys):
    def error(*flags, **options):
        assert staged(*flags, **options) == 2
        return capsys.readouterr().err

    assert "--output must name" in error(command=["card"])
    assert "no run to resume" in error("--resume")
    assert staged("--only=checks") == 0
    before = (tmp_path / "out" / "events.jsonl").read_bytes()
    assert "is not empty" in error()
    assert "the model has changed" in error("--resume", "--rehearse")
    monkeypatch.setattr("headrace.scripts.bench.card.stages.SOURCES", "other")
    assert "the source has changed" in error("--resume")
    assert (tmp_path / "out" / "events.jsonl").read_bytes() == before


def test_the_speed_stages_lose_one_kernel_and_one_run_alone(staged, tmp_path):
    runs = {}

    def answer(stage, job):
        if stage in ("speed", "speculation"):
            runs[job.name] = "--compare" in job.call.args[0]
        return Ending("crashed", problem="crashed") if job.name in ("delta_scan: prompts", "flood") else None

    assert staged("--only=speed", "--only=speculation", "--only=profile", "--compare", answer=answer) == 1
    assert runs == dict.fromkeys(loads.CARD.runs, True) | dict.fromkeys(loads.CARD.speculation, False)
    assert "| met" in (tmp_path / "out" / "report.md").read_text()
    assert ("profile" in staged.stages(), "tuning" in staged.stages(), staged.installed()) == (True, False, None)


def trial(rows, microseconds, splits=None, in_use=False):
    if splits is None:
        return {"rows": rows, "microseconds": microseconds}
    product = {"outputs": 64, "inputs": 4096, "group_size": 128, "rows": rows}
    entry = {"product": product, "tiling": {"rows": 8, "splits": splits, "warpgroups": 1, "stages": 2}}
    return {"rows": rows, "microseconds": microseconds, "entry": entry, "in_use": in_use}


def test_a_tiling_must_be_clearly_faster():
    timed = [
        trial(8, 10, 1, True),
        trial(8, 9, 2),
        trial(8, 8, 4),
        trial(8, 1),
        trial(16, 10, 1, True),
        trial(16, 9.9, 2),
    ]
    (entry,) = choices.products([[*timed, {"rows": 8, "in_use": False, "problem": "failed"}]], Tuning())
    assert (entry.product.rows, entry.tiling.splits) == (8, 4)


@pytest.mark.parametrize(("at_256", "at_512", "expected"), [(1, 1, 512), (1, 9, 256), (9, 1, 128)])
def test_the_kernel_keeps_the_rows_at_which_it_beats_xla(at_256, at_512, expected):
    timed = [trial(256, at_256, 1), trial(256, 5), trial(512, at_512, 1), trial(512, 5)]
    assert choices.most_kernel_rows([timed], Tuning()) == expected
    assert choices.most_kernel_rows([timed[:3]], Tuning(most_kernel_rows=64)) == 64


def test_attentions_settings_must_win_over_all_contexts():
    times = {(2, 32): (10, 100), (1, 16): (5, 300), (4, 64): (11, 70), (1, 32): (1,)}
    timed = [
        {"rows": 1, "tokens": i, "microseconds": t, "fields": {"attention_blocks": a, "most_attention_splits": b}}
        for (a, b), each in times.items()
        for i, t in enumerate(each)
    ]
    assert choices.attention(timed, Tuning()) == {"attention_blocks": 4, "most_attention_splits": 64}
