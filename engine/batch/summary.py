"""What a job gives back."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ...model.base.errors import BatchError
from ..openai.responses import Json

if TYPE_CHECKING:
    import pandas


@dataclass
class BatchSummary:
    """`succeeded` and `failed` count the whole output. The rest is about this run."""

    succeeded: int = 0
    failed: int = 0
    resumed: int = 0  # results that were already there
    prompt_tokens: int = 0
    completion_tokens: int = 0
    seconds: float = 0.0
    results: list[Json] | None = field(default=None, repr=False)  # of a job with no output, in order

    def __post_init__(self) -> None:
        self.make_frame: Callable[[], pandas.DataFrame] | None = None  # internal: the job sets it

    def to_pandas(self) -> "pandas.DataFrame":
        """The input's rows and columns, then the answer and any error. It reads the input and the output again."""
        if self.make_frame is None:
            raise BatchError("to_pandas reads the job's input and output again, which a pipe or a copied summary can't")
        return self.make_frame()

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """A copy has the figures and the results, and no hold on the job."""
        return BatchSummary, tuple(getattr(self, each.name) for each in dataclasses.fields(self))
