"""Examples for the first-use check that go wrong as a kernel might. Child processes import them from here."""

import os
import time

import jax
import numpy as np
from headrace.model.backends import cards
from headrace.model.backends.pallas import Pallas


def _only_in_the_kernel(backend, fault):
    return lambda x: [fault(x) if isinstance(backend, Pallas) else x], (np.ones(2, np.float32),)


def right(backend, _):
    return _only_in_the_kernel(backend, lambda x: x)


def wrong(backend, _):
    return _only_in_the_kernel(backend, lambda x: x * 1.1)


def not_a_number(backend, _):
    return _only_in_the_kernel(backend, lambda x: x * np.nan)


def raises(backend, _):
    return _only_in_the_kernel(backend, lambda x: 1 / 0)


def lacks_memory(backend, _):
    return _only_in_the_kernel(backend, lambda x: np.zeros(1 << 50))


def aborts(backend, _):
    return _only_in_the_kernel(backend, lambda x: os.abort())


def compiles_for_ever(backend, _):
    return _only_in_the_kernel(backend, lambda x: time.sleep(1000))


def hangs(backend, _):
    return _only_in_the_kernel(backend, lambda x: jax.pure_callback(lambda _: time.sleep(1000), x, x))


def plant(monkeypatch, name, example):
    monkeypatch.setitem(cards.KERNELS, name, cards.KERNELS[name]._replace(examples=lambda *_: [("planted", example)]))
