"""The stages of `bench card`, in order. This process never opens the card: only its children do."""

import functools
import time
import typing
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp

from ....checkpoints.checkpoint import Checkpoint
from ....engine.common.engine_options import EngineOptions
from ....engine.core.opened import open_model
from ....engine.device import cache_folder, cores, tunings
from ....model.backend import Loops
from ....model.backends import card_checks, card_examples, cards, verdicts
from ....model.backends.card_checks import Check, Site
from ....model.backends.pallas import Pallas
from ....model.backends.verdicts import Verdict
from ....model.base.child import Ending, Task
from ....model.base.sources import SOURCES
from ....model.config.families import REFERENCE_MODEL
from ....model.kernels.pallas import Card
from ....model.kernels.pallas.tuning import Tuning
from ....model.weights.building import abstract_params
from ....model.weights.formats import WeightFormat
from . import choices, items, loads, parity, tower, trials
from .journal import EventLog, Stop

STAGES = ("checks", "parity", "speed", "speculation", "images", "tuning", "mma", "profile")

_INT4 = WeightFormat(jnp.bfloat16, int4=True)
_BFLOAT16 = WeightFormat(jnp.bfloat16)
_PARITY_DEADLINE = 300  # seconds, in which two engines compile
_FORMATS = {"int4": "int4", "bfloat16": None}  # and their `quantization`
_CHILD_BYTES = 8 << 30  # of the card, that each of several children may need


class Survey:
    """What is known of a card so far."""

    def __init__(
        self, folder: Path, model: str | None, budget: float, *, rehearse: bool = False, resume: bool = False
    ) -> None:
        jax.config.update("jax_platforms", "cpu")
        self.folder = folder.absolute()
        self.rehearse = rehearse
        self.loads = loads.REHEARSAL if rehearse else loads.CARD
        self.model = model if model is not None else REFERENCE_MODEL
        self.is_reference = self.model == REFERENCE_MODEL and not rehearse
        settings = loads.TINY_MODEL if rehearse else _open(self.model).settings
        identity = {"source": SOURCES, "JAX version": jax.__version__, "model": settings}
        self.journal = EventLog(self.folder, identity, resume, budget)
        if rehearse:
            self.model = loads.write_model(self.folder / "work" / "tiny", settings)
        self.config = _open(self.model).config
        self._short_model = loads.write_model(self.folder / "work" / "short", loads.shortened(settings))
        self._cache = self.folder / "work" / "headrace" if rehearse else cache_folder.location()

        self.machine: dict[str, Any] | None = None
        self.tuning = Tuning()
        self.unsuitable: dict[str, str] = {}  # kernels that the model's sizes rule out
        self.kernels: list[str] = []  # those that nothing has been found wrong with
        self.verdicts: dict[tuple[str, str], Verdict] = {}  # by stage and check
        self.agrees = False  # with XLA, under these kernels and this tuning
        self.head: choices.Head | None = None  # what 8 bits gain and lose there
        self.runs: dict[str, Any] = {}
        self.profiles: dict[str, Any] = {}
        self.installed: Path | None = None
        self.stopped: str | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.journal.close()

    def run(self, stages: Collection[str], *, install: bool, compare: bool = False) -> None:
        timed = bool({"tuning", "speed", "speculation", "profile"} & {*stages})
        self.stopped = "it was interrupted"
        try:
            self._meet_card()
            self._check()
            if timed or "parity" in stages:
                self._compare_with_xla()
            if self.agrees and "speed" in stages:
                self._measure("speed", self.loads.runs, self.runs, ["--compare"] * compare)
            if self.agrees and "speculation" in stages and self.config.deltanet:
                self._speculate()
            if "images" in stages:
                call = functools.partial(tower.compare, self.config, self.loads)
                self._run("images", [self._job("tower", call, 120)], self.tuning)
            untuned = self.tuning
            if self.agrees and "tuning" in stages:
                self._tune(install)
            if self.tuning != untuned and "speed" in stages:
                self._measure("tuned speed", {"int4, tuned": self.loads.runs["int4"]}, self.runs, [])
            if "mma" in stages:
                self._check_mma()
            if self.agrees and "profile" in stages:
                self._measure("profile", self.loads.profiles, self.profiles, [])
            self.stopped = None
        except Stop as reason:
            self.stopped = str(reason)

    def failures(self) -> dict[tuple[str, str], str]:
        """By stage and item. Each reads on from "it"."""
        found = {key: ending.problem for key, ending in self.journal.endings.items() if ending.problem}
        found |= {key: verdict.problem for key, verdict in self.verdicts.items() if verdict.problem}
        for key, ending in self.journal.endings.items():
            if isinstance(ending.value, dict) and "mean_gap" in ending.value and not parity.agrees(ending.value):
                found[key] = "gave logprobs that differ from XLA's"
            if key[0] == "images" and ending.value and not tower.agrees(ending.value):
                found[key] = "gave rows that differ from XLA's"
        if (cold := self.runs.get("cold")) and (warm := self.runs.get("int4")):
            if warm["programs_added"]:
                found["speed", "int4"] = f"missed the compile cache, and added {warm['programs_added']} programs to it"
            if warm["reply"] != cold["reply"]:
                found["speed", "int4"] = "gave other tokens from the compile cache than the run that filled it"
        return found

    # The stages

    def _meet_card(self) -> None:
        """Never taken from an earlier run, which may have been on another card."""
        job = self._job("machine", functools.partial(items.machine, self.config), 60)
        ending = self.journal.run("machine", [job], settings=time.time())["machine"]
        if problem := ending.problem and f"opening the card {ending.problem}":
            raise Stop(f"{problem}; see {self.journal.log_of('machine', 'machine')}")
        if obstacle := ending.value.get("obstacle"):
            raise Stop(obstacle if self.rehearse else f"{obstacle}; `headrace bench card --rehearse` needs no card")
        self._site = Site(*ending.value["site"])
        self._card = Card(**ending.value["card"])
        self._at_once = _children_at_once(ending.value)
        if not (earlier := [event for event in self.journal.events if event["event"] == "card"]):
            tuning = tunings.installed(self._site.kind, self._cache) or Tuning()
            self.journal.note("card", kind=self._site.kind, tuning=tuning.model_dump() | {"card": self._site.kind})
            earlier = self.journal.events[-1:]
        if earlier[0]["kind"] != self._site.kind:
            raise Stop(f"the run began on {earlier[0]['kind']}, and this is {self._site.kind}; name a new folder")
        self.machine = ending.value
        self._adopt(Tuning.model_validate(earlier[0]["tuning"]))

    def _check(self) -> None:
        obstacles = cards.obstacles(self.config, _INT4, int8_head=True)
        self.unsuitable = {name: why for name, why in obstacles.items() if why}
        self.kernels = [name for name, why in obstacles.items() if not why]
        failed = self._run_checks("checks", self._checks(self.tuning), self.tuning)
        self.kernels = [name for name in self.kernels if name not in failed]
        if failed - {cards.LOOPS}:  # those kernels were in the loops
            loops = [check for check in self._checks(self.tuning) if check.kernel == cards.LOOPS]
            self._run_checks("checks again", loops, self.tuning)

    def _compare_with_xla(self) -> None:
        """If they differ, each kernel runs alone to find the culprit. If none is, CUDA graphs are the suspect."""
        endings = self._run_parity("parity")
        differing = [name for name, ending in endings.items() if ending.settled and not parity.agrees(ending.value)]
        if not differing:
            self.agrees = all(ending.settled for ending in endings.values())
            return
        plain = self.tuning.model_copy(update={"loops": "no_graphs"})
        in_use = self._engine_kernels()
        jobs = [self._parity_job(name, _FORMATS[differing[0]], [name], plain) for name in in_use]
        endings = self._run("parity by kernel", jobs, plain, self._at_once)
        culprits = [name for name, ending in endings.items() if _at_fault(ending)]
        for check in self._checks(self.tuning):
            if check.kernel in culprits:
                self._keep(check, Verdict("passed, but `headrace bench card` found the kernel wrong in a whole model"))
        self.kernels = [name for name in self.kernels if name not in culprits]
        if not culprits:
            if not all(ending.settled for ending in endings.values()):
                return
            self._adopt(plain)
        self.agrees = all(parity.agrees(ending.value) for ending in self._run_parity("parity again").values())

    def _tune(self, install: bool) -> None:
        tuned = self._tune_kernels()
        before = [card_checks.place(check, self._site, Path()) for check in self._checks(self.tuning)]
        changed = [check for check in self._checks(tuned) if card_checks.place(check, self._site, Path()) not in before]
        if self._run_checks("checks of the tuning", changed, tuned):
            tuned = self.tuning

        jobs = []
        for loops in typing.get_args(Loops):
            options = self._options("int4", self._engine_kernels(), tuned.model_copy(update={"loops": loops}))
            call = functools.partial(parity.time_loops, self._short_model, options, self.loads, self._lock)
            jobs.append(self._job(loops, call, _PARITY_DEADLINE))
        endings = self._run("loops", jobs, tuned, self._at_once)
        if best := choices.loops({name: ending.value for name, ending in endings.items()}, tuned.loops):
            self._adopt(tuned.model_copy(update={"loops": best}))
            if install:
                self.installed = tunings.install(self.tuning, self._site.kind, self._cache)

    def _tune_kernels(self) -> Tuning:
        card = self._card._replace(tuning=self.tuning)
        calls: dict[str, Callable[..., Any]] = {}
        matrices = []
        if "int4_matmul" in self.kernels:
            every = card._replace(tuning=Tuning())  # so that a limit of 0 rows is put to the test again
            params = abstract_params(self.config, _INT4, 1, Pallas(kernels=(), int8_head=True).lay_out)
            matrices = card_examples.matrices(params, every)[: 1 if self.rehearse else None]
            with_norm = "add_norm" in self.kernels
            calls |= {str(matrix): functools.partial(trials.products, matrix, with_norm) for matrix in matrices}
        if any(matrix.int8 for matrix in matrices):
            calls[trials.HEAD_LOSS] = trials.head_loss
        if "attention" in self.kernels:
            calls["attention"] = trials.attention
        if "delta_step" in self.kernels and card.tma:
            calls["delta_step"] = trials.delta_step
        if "delta_step" in self.kernels:
            calls["records"] = trials.records
        arguments = self.config, card, self.loads, self._lock
        jobs = [self._job(name, functools.partial(call, *arguments), 150) for name, call in calls.items()]
        found = {
            name: ending.value or [] for name, ending in self._run("tuning", jobs, self.tuning, self._at_once).items()
        }

        layers = [found[str(matrix)] for matrix in matrices if not matrix.int8]
        heads = [found[str(matrix)] for matrix in matrices if matrix.int8]
        self.head = choices.head(heads, found.get(trials.HEAD_LOSS, []))
        changes = {
            "int8_head": self.head.worthwhile if self.head else self.tuning.int8_head,
            "products": choices.products([*layers, *heads], self.tuning),
            "most_kernel_rows": choices.most_kernel_rows(layers, self.tuning),
            "most_int8_head_rows": choices.most_int8_head_rows(heads, self.tuning),
            "most_spread_delta_rows": choices.most_spread_delta_rows(found.get("delta_step", []), self.tuning),
        }
        changes |= choices.attention(found.get("attention", []), self.tuning)
        changes |= choices.records(found.get("records", []), self.tuning)
        return self.tuning.model_copy(update=changes)

    def _measure(
        self, stage: str, benchmarks: dict[str, tuple[str, ...]], results: dict[str, Any], more: list[str]
    ) -> None:
        """One at a time, each with the whole card. They share a compile cache, which is empty for the run "cold"."""
        options = self._options(None, self._engine_kernels(), self.tuning)
        common = [f"--model={self.model}", "--random_weights", "--kernels=pallas", f"--tuning={options['tuning']}"]
        common += [f"--disabled_kernels={name}" for name in options["disabled_kernels"]]
        cache = self.folder / "work" / "timed-programs"
        for name, arguments in benchmarks.items():
            dtype = ["--dtype=bfloat16"] * self.rehearse
            call = functools.partial(items.benchmark, [*arguments, *common, *dtype, *more], empty_cache=name == "cold")
            job = self._job(name, call, 1200 if more else 300, sharing=False, cache=cache)
            if (value := self._run(stage, [job], self.tuning)[name].value) is not None:
                results[name] = value

    def _speculate(self) -> None:
        """With Qwen3.5's draft head, once an engine that drafts has agreed with XLA too."""
        options = self._options("int4", self._engine_kernels(), self.tuning)
        options["speculative_config"] = {"method": "mtp", "num_speculative_tokens_per_batch_size": [[1, 4, 3]]}
        call = functools.partial(parity.compare, self._short_model, options, self.loads)
        job = self._job("int4", call, _PARITY_DEADLINE)
        if parity.agrees(self._run("parity with drafts", [job], self.tuning)[job.name].value):
            self._measure("speculation", self.loads.speculation, self.runs, [])

    def _check_mma(self) -> None:
        """Hopper can run the products of the cards that lack `wgmma`, so a visit to one tests those too."""
        if self._card.wgmma:
            kernels = {"int4_matmul", "attention", "delta_scan", "experts"}
            checks = [check for check in self._checks(self.tuning, wgmma=False) if check.kernel in kernels]
            self._run_checks("mma", checks[: 1 if self.rehearse else None], self.tuning)

    # What they share

    @property
    def _lock(self) -> Path:
        return self.folder / "work" / "lock"

    def _adopt(self, tuning: Tuning) -> None:
        self.tuning = tuning
        tunings.write(tuning, self.folder / "tuning.json")

    def _job(
        self, name: str, call: Callable[[], Any], seconds: int, sharing: bool = True, cache: Path | None = None
    ) -> Task:
        environment = {"JAX_COMPILATION_CACHE_DIR": str(cache or self.folder / "work" / "programs")}
        environment |= {"JAX_ENABLE_COMPILATION_CACHE": "1"} | (card_checks.SHARING if sharing else {})
        if self.rehearse:
            environment |= {"JAX_PLATFORMS": "cpu", cards.INTERPRET: "1", "XDG_CACHE_HOME": str(self._cache.parent)}
            environment["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
            environment["PJRT_NPROC"] = (
                "16"  # each block of an interpreted cluster holds one of XLA's threads while it waits
            )
        return Task(name, call, seconds * self.loads.patience, environment)

    def _run(self, stage: str, jobs: Sequence[Task], tuning: Tuning, at_once: int = 1) -> dict[str, Ending]:
        """Children may run out of memory or time side by side, so each that did gets one more try alone."""
        endings = self._run_once(stage, jobs, tuning, at_once)
        if at_once > 1:
            endings |= self._run_once(stage, [job for job in jobs if not endings[job.name].settled], tuning, 1)
        return endings

    def _run_once(self, stage: str, jobs: Sequence[Task], tuning: Tuning, at_once: int) -> dict[str, Ending]:
        """After a crash, a hang or a timeout, it goes on only if the card still adds up. It never resets the card."""
        known = len(self.journal.events)
        settings = {"kernels": self.kernels, "tuning": tunings.digest(tuning)}
        endings = self.journal.run(stage, jobs, settings, at_once)
        if any(event.get("how") in ("crashed", "hung", "timed out") for event in self.journal.events[known:]):
            probe = self._job("small sum", functools.partial(items.small_sum, self._site.kind), 30)
            if not self.journal.run("machine", [probe], settings=time.time())[probe.name].value:
                raise Stop(f"the card no longer answers after a failure in the stage {stage}")
        return endings

    def _checks(self, tuning: Tuning, **features: Any) -> list[Check]:
        """All that an engine makes in int4, and its loops in bfloat16."""
        card = self._card._replace(tuning=tuning, **features)
        int8_head = "int4_matmul" in self.kernels and tuning.int8_head
        backend = Pallas(kernels=tuple(self.kernels), card=card, loops=tuning.loops, int8_head=int8_head)
        dense = Pallas(
            kernels=tuple(name for name in self.kernels if name != "int4_matmul"), card=card, loops=tuning.loops
        )
        return cards.checks(backend, self.config, _INT4) + cards.loop_checks(dense, self.config, _BFLOAT16)

    def _run_checks(self, stage: str, checks: Sequence[Check], tuning: Tuning) -> set[str]:
        """Whatever the engine remembers. The verdicts replace its own. Returns the kernels that failed."""
        endings: dict[str, Ending] = {}
        for among, at_once in card_checks.rounds(checks, self._at_once):
            calls = {check.name: card_checks.job(check, self._site).call for check in among}
            jobs = [self._job(name, call, card_checks.DEADLINE) for name, call in calls.items()]
            endings |= self._run(stage, jobs, tuning, at_once)
        for check in checks:
            verdict = Verdict(*card_checks.verdict_of(endings[check.name]))
            self.verdicts[stage, check.name] = verdict
            self._keep(check, verdict)
        return {check.kernel for check in checks if self.verdicts[stage, check.name].problem}

    def _keep(self, check: Check, verdict: Verdict) -> None:
        verdicts.keep(card_checks.place(check, self._site, self._cache / cache_folder.KERNELS), verdict)

    def _engine_kernels(self) -> list[str]:
        return [name for name in self.kernels if not self.rehearse or name == loads.REHEARSED_KERNEL]

    def _options(self, quantization: str | None, kernels: Collection[str], tuning: Tuning) -> dict[str, Any]:
        path = self.folder / "work" / f"tuning-{tunings.digest(tuning)}.json"
        tunings.write(tuning, path)
        disabled = [name for name in cards.KERNELS if name not in kernels]
        return {"quantization": quantization, "kernels": "pallas", "disabled_kernels": disabled, "tuning": str(path)}

    def _parity_job(self, name: str, quantization: str | None, kernels: Collection[str], tuning: Tuning) -> Task:
        options = self._options(quantization, kernels, tuning)
        call = functools.partial(parity.compare, self._short_model, options, self.loads)
        return self._job(name, call, _PARITY_DEADLINE)

    def _run_parity(self, stage: str) -> dict[str, Ending]:
        jobs = [self._parity_job(name, each, self._engine_kernels(), self.tuning) for name, each in _FORMATS.items()]
        return self._run(stage, jobs, self.tuning, self._at_once)


def _open(model: str) -> Checkpoint:
    return open_model(model, EngineOptions(random_weights=True)).checkpoint


def _at_fault(ending: Ending) -> bool:
    """An exception may be anybody's."""
    return ending.how in ("crashed", "hung") or (ending.how == "returned" and not parity.agrees(ending.value))


def _children_at_once(machine: dict[str, Any]) -> int:
    if machine["about"].get("compute_mode", "Default") != "Default":  # the card takes one process at a time
        return 1
    most = card_checks.children_at_once(cores.usable_cores())
    return min(most, max(machine["memory"] // _CHILD_BYTES, 1)) if machine["memory"] else most
