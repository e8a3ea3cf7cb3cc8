"""The LoRA adapters that requests name, read once and kept on the host."""

import threading
from collections.abc import Callable

from ...checkpoints.adapters import Adapter, adapter_of, read_adapter
from ...checkpoints.checkpoint import Checkpoint
from ...checkpoints.files import Hub, Source, locate
from ...checkpoints.peft import adapter_files
from ...model.base.errors import CheckpointError, RequestError, brief
from ..common.engine_options import MAX_LORA_RANK, USUAL_LORA_RANK, EngineOptions
from ..common.inputs import LoRARequest


class AdapterShelf:
    """Those of `lora_modules` are read at the start, for good. Any other is read again when its files change."""

    def __init__(self, options: EngineOptions, checkpoint: Checkpoint, hub: Hub) -> None:
        self._checkpoint = checkpoint
        self._hub = hub
        self.enabled = bool(options.enable_lora or options.lora_modules)
        self.named: dict[str, Adapter] = {}
        for name, path in (options.lora_modules or {}).items():
            adapter = self.named[name] = read_adapter(locate(path, hub=hub), checkpoint)
            _check_rank(path, adapter.ranks.usual, "max_lora_rank", options.max_lora_rank)
            _check_rank(path, adapter.ranks.experts, "max_expert_lora_rank", options.max_expert_lora_rank)
        ranks = [adapter.ranks for adapter in self.named.values()]
        self.most_rank = options.max_lora_rank or max([USUAL_LORA_RANK, *(each.usual for each in ranks)])
        # None leaves it to the memory plan. That room is large, so lora_modules alone take only what they need.
        self.expert_rank = options.max_expert_lora_rank
        needed = max((each.experts for each in ranks), default=0)
        if self.expert_rank is None and (needed or not options.enable_lora):
            self.expert_rank = needed
        self._room = options.max_cpu_loras or 2 * options.max_loras
        self._kept: dict[object, Adapter] = {}  # by their files or their request, from the least recently used
        self._snapshots: dict[str, Source] = {}  # by Hub name
        self._lock = threading.Lock()

    def find(self, request: LoRARequest | str | None) -> Adapter | None:
        """Text is a name among `lora_modules`, and never a path."""
        if request is None:
            return None
        if not self.enabled:
            raise RequestError("a LoRA adapter needs an engine with room for it; set enable_lora=True")
        if isinstance(request, LoRARequest):
            with self._lock:
                return self._read(str(request.lora_path)) if request.lora is None else self._take(request)
        if not isinstance(request, str) or request not in self.named:
            raise RequestError(f"lora_request is a LoRARequest, or a name among lora_modules; not {brief(request)}")
        return self.named[request]

    def _read(self, path: str) -> Adapter:
        source = self._snapshots.get(path) or locate(path, hub=self._hub)
        if source.repository:
            self._snapshots[path] = source
        statuses = [file.stat() for file in adapter_files(source)]
        key = tuple((each.st_dev, each.st_ino, each.st_size, each.st_ctime_ns) for each in statuses)
        return self._keep(key, path, lambda: read_adapter(source, self._checkpoint))

    def _take(self, request: LoRARequest) -> Adapter:
        label = f"the adapter {brief(request.lora_name)}"
        return self._keep(
            request.identity, label, lambda: adapter_of(request.lora or {}, self._checkpoint.config, label)
        )

    def _keep(self, key: object, label: str, make: Callable[[], Adapter]) -> Adapter:
        adapter = self._kept.pop(key, None) or make()
        _check_rank(label, adapter.ranks.usual, "max_lora_rank", self.most_rank)
        self._kept[key] = adapter
        if len(self._kept) > self._room:
            del self._kept[next(iter(self._kept))]
        return adapter


def _check_rank(label: str, rank: int, option: str, most: int | None) -> None:
    most = MAX_LORA_RANK if most is None else most
    if rank > most:
        raise CheckpointError(f"{label} has the rank {rank}, above {option}={most}; raise that")
