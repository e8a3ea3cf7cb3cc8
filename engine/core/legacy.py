"""A batch job that release 0.1.0 began finishes as it began. So `legacy`, wherever it appears, reads as that did.

| Under `legacy` | Where |
|---|---|
| The context may be LongRoPE's long one, and `rope_scaling` hides all of `rope_parameters` | here |
| Users' text may spell special tokens, start tokens are as the files give them, and fewer of those are read | `text/` |
| generation_config.json and the files of sentence-transformers count for less | `sampling_defaults.py`, `pooling.py` |
| Calls are written back as a JSON list, and read with no allowance for slips | `conversation.py`, `openai/` |
| Columns are settings, placeholders are words, and a last reply is answered | `batch/` |
| Excel's cells have no format, a TSV's quotes are guessed at, and an object is one record | `inputs/` |
"""

import dataclasses

from ...checkpoints.checkpoint import Checkpoint
from ...model.config import families
from ...model.config.settings import ROPE_NUMBERS, text_settings


def legacy_checkpoint(checkpoint: Checkpoint) -> Checkpoint:
    config = checkpoint.config
    text = text_settings(checkpoint.settings)
    if text.get("rope_scaling") and any(key in (text.get("rope_parameters") or {}) for key in ROPE_NUMBERS):
        config = families.parse_config(text | {"model_type": checkpoint.family, "rope_parameters": None})
    return dataclasses.replace(checkpoint, config=dataclasses.replace(config, short_context=None))
