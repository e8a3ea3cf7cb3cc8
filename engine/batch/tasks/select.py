"""Which task a job's settings ask for."""

from ....model.base.errors import OptionError
from ...common.request_options import PoolingParams
from ...core.opened import OpenedModel
from ..options import BatchOptions
from .extraction import Extraction
from .generation import Generation
from .labelling import Labelling
from .task import BatchTask
from .vectors import NOT_FOR_VECTORS, Vectors


def select_task(opened: OpenedModel, options: BatchOptions, pooling: PoolingParams | None = None) -> BatchTask:
    if pooling is not None:
        for name in options.model_dump(include=set(NOT_FOR_VECTORS), exclude_defaults=True):
            raise OptionError(f"{name} doesn't apply to embeddings; leave it unset")
        return Vectors(pooling)
    if options.choices:
        return Labelling(options.choices, opened.default_params)
    if options.json_schema is not None:
        return Extraction(options.json_schema)
    return Generation()
