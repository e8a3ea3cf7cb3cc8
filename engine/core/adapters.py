"""The LoRA adapters that requests name, read once and kept on the host."""

import threading

from ...checkpoints.adapters import Adapter, adapter_files, read_adapter
from ...checkpoints.files import Hub, Source, locate
from ...model.base.errors import RequestError, brief
from ...model.config import ModelConfig
from ..common.engine_options import MAX_LORA_RANK, USUAL_LORA_RANK, EngineOptions
from ..common.inputs import LoRARequest


class AdapterShelf:
    """Those of `lora_modules` are read at the start, for good. Any other is read again when its files change."""

    def __init__(self, options: EngineOptions, config: ModelConfig, hub: Hub) -> None:
        self._config = config
        self._hub = hub
        self.enabled = bool(options.enable_lora or options.lora_modules)
        self.named = {
            name: read_adapter(locate(path, hub=hub), config, options.max_lora_rank or MAX_LORA_RANK)
            for name, path in (options.lora_modules or {}).items()
        }
        self.most_rank = options.max_lora_rank or max([USUAL_LORA_RANK, *(each.rank for each in self.named.values())])
        self._room = options.max_cpu_loras or 2 * options.max_loras
        self._kept: dict[object, Adapter] = {}  # by their files, from the least recently used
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
                return self._read(str(request.lora_path))
        if not isinstance(request, str) or request not in self.named:
            raise RequestError(f"lora_request is a LoRARequest, or a name among lora_modules; not {brief(request)}")
        return self.named[request]

    def _read(self, path: str) -> Adapter:
        source = self._snapshots.get(path) or locate(path, hub=self._hub)
        if source.repository:
            self._snapshots[path] = source
        statuses = [file.stat() for file in adapter_files(source)]
        key = tuple((each.st_dev, each.st_ino, each.st_size, each.st_ctime_ns) for each in statuses)
        adapter = self._kept.pop(key, None) or read_adapter(source, self._config, self.most_rank)
        self._kept[key] = adapter
        if len(self._kept) > self._room:
            del self._kept[next(iter(self._kept))]
        return adapter
