"""The draft lengths that the options allow."""

from ....model.base.errors import OptionError
from ....sched import Buckets
from ...common.speculative_config import MAX_DRAFTS, SpeculativeConfig

_USUAL_CEILING = 7  # with the token before them, the 8 rows that a GPU's smallest product has anyway
_CHEAP_ROWS = 256  # beyond so many in a step, no device checks drafts for less than it would decode them


def pinned(config: SpeculativeConfig, rows: int) -> int | None:
    """The length that is fixed for so many sequences, if any."""
    table = config.num_speculative_tokens_per_batch_size or ()
    return next((drafts for first, last, drafts in table if first <= rows <= last), None)


def most_drafts(config: SpeculativeConfig, slots: int, token_budget: int) -> dict[int, int]:
    """For each bucket of rows."""
    ceiling = min(config.num_speculative_tokens or _USUAL_CEILING, MAX_DRAFTS)
    most = {}
    fewest = 1
    for bucket in Buckets(1, slots).sizes:
        room = token_budget // bucket - 1
        tuned = min(ceiling, room, max(_CHEAP_ROWS // bucket - 1, 1))
        pins = {pinned(config, rows) for rows in range(fewest, bucket + 1)}
        most[bucket] = max(tuned if pin is None else pin for pin in pins)
        if most[bucket] > room:
            raise OptionError(
                f"num_speculative_tokens_per_batch_size asks for {most[bucket]} drafts in steps of {bucket} rows; "
                f"lower that or max_num_seqs, or raise max_num_batched_tokens to {bucket * (most[bucket] + 1)}"
            )
        fewest = bucket + 1
    return most
