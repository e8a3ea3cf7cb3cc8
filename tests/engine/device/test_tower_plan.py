"""The memory that a vision tower is given."""

import jax
import jax.numpy as jnp
import pytest
import qwen
import tiny
from headrace.engine import RequestError
from headrace.engine.common.engine_options import EngineOptions
from headrace.engine.device import hardware
from headrace.engine.device.hardware import Memory
from headrace.engine.device.planner import Planner
from headrace.engine.device.programs.encode import tower_programs
from headrace.engine.device.tower_plan import TowerForm, TowerSize
from headrace.model.backends.native import Cpu, Native
from headrace.model.backends.xla import Xla
from headrace.model.config.families import parse_config
from headrace.model.config.vision import REFERENCE_TOWER, parse_vision
from headrace.model.kernels.native import isa
from headrace.model.weights.formats import WeightFormat
from headrace.model.weights.params import size_in_bytes
from seeing import image, prompt

TEXT = parse_config(qwen.CONFIGS["Qwen3.5-4B"])
TOWER = parse_vision("qwen3_5", {"vision_config": REFERENCE_TOWER}, TEXT)


@pytest.mark.parametrize("backend", [Xla(), Native(cpu=Cpu(isa.choose())).for_tower(exact=False)], ids=str)
def test_the_estimate_covers_what_xla_needs(backend):
    form = TowerForm(TOWER, backend, jnp.float32)
    for program in tower_programs(form, 2048):
        inputs = program.example(None)
        with jax.default_device(jax.devices("cpu")[0]):
            used = jax.jit(program.run).lower(None, None, inputs).compile().memory_analysis()
        assert used.temp_size_in_bytes + used.output_size_in_bytes + size_in_bytes(inputs.x) <= form.working_bytes(2048)
    assert form.working_bytes(2048) < 4 * TOWER.heads * 2048**2  # the scores of all heads


def test_the_cache_leaves_room_for_it():
    def cache(tower):
        sizes = TEXT, WeightFormat(jnp.bfloat16), Xla(gpu=True), EngineOptions(), Memory(76 * 10**9, 76 * 10**9)
        return Planner(*sizes, tower=tower).plan().pool_bytes

    assert 3 * 10**9 < cache(None) - cache(TowerSize(TOWER, 65_536)) < 4 * 10**9
    assert 10**9 / 2 < cache(None) - cache(TowerSize(TOWER, 2048)) < 2 * 10**9


def test_a_model_that_fits_only_without_it_still_starts(sighted, monkeypatch, caplog):
    monkeypatch.setattr(hardware, "measure_memory", lambda *_: Memory(10**9, 10**9))
    monkeypatch.setattr(TowerSize, "bytes", lambda *_: 10**9)
    llm = tiny.engine(sighted("qwen3_5"))
    assert "Images will be refused" in caplog.text
    with pytest.raises(RequestError, match="does not fit in memory"):
        llm.generate(prompt(image(8, 8)))
