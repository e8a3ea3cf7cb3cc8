"""The short mixed text on which int4 calibrates itself. A change to it changes every calibrated model's weights."""

import contextlib
import datetime

import numpy as np

from ...model.base.errors import HeadraceError
from .tokenizer import Tokenizer

_LENGTH = 256  # tokens in each sequence

_QUESTION = "My bread comes out dense. What am I doing wrong?"
_ANSWER = (
    "Most likely the dough needs more time. Try these:\n\n"
    "1. **Let it rise** until it has doubled, about 90 minutes at 24 °C.\n"
    "2. Check that the yeast isn't past its date.\n\nDoes that help?"
)
_PROSE = """The ferry left before dawn, and by the time the sun was up the islands had sunk behind us. An old \
woman beside me was mending a net. "You won't find work there," she said, without looking up, "but you may find \
something better."

In 1846 the astronomers in Berlin pointed their telescope where the calculation told them to, and found a planet. Its \
pull had been disturbing the orbit of Uranus for decades. The discovery persuaded many that the laws of motion hold \
throughout the solar system.

The tenant shall give two months' written notice. Prices rose by 3.7% last year, while wages hardly changed, and \
the council has promised a review of rents, schools and public transport."""
_CODE = """def merge(left: list[int], right: list[int]) -> list[int]:
    # Both lists are sorted.
    if not left or not right:
        return left + right
    return sorted([*left, *right])

const reply = await fetch(`/users/${id}`); // {"name": "Ana", "admin": false}
SELECT city, COUNT(*) FROM orders WHERE total > 250 GROUP BY city;
If 3x + 7 = 22, then $x = \\frac{15}{3} = 5$.
"""
_LANGUAGES = """Le marché ouvre à huit heures, même quand il pleut. Der Zug nach München hat heute zwanzig Minuten \
Verspätung. ¿Dónde dejaste las llaves de la casa? 今天天气很好。我们去公园散步吧。\
明日は雨が降るそうです。Вчера мы долго гуляли. أين أقرب محطة؟ आज बहुत गर्मी है।
"""


def sample_ids(tokenizer: Tokenizer, vocab_size: int) -> np.ndarray:
    """int32 [2, tokens]: a conversation and prose, and then code and several languages."""
    chat = f"{_QUESTION}\n{_ANSWER}\n"
    messages = [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}]
    fixed_date = {"strftime_now": datetime.date(2025, 3, 14).strftime}  # some templates write today's
    with contextlib.suppress(HeadraceError):  # a base model has no template
        chat = tokenizer.chat_template.render(messages, add_generation_prompt=False, chat_template_kwargs=fixed_date)
    texts = chat + _PROSE, _CODE + _LANGUAGES + _PROSE
    sequences = [[token for token in tokenizer.encode(text) if token < vocab_size] for text in texts]
    return np.array([np.resize(ids, _LENGTH) for ids in sequences], np.int32)
