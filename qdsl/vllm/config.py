"""The quantization config, which gives each of vLLM's layers its method."""

from typing import Any

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig


class QdslConfig(QuantizationConfig):  # type: ignore[misc]
    """The `quantization_config` of config.json, as plain data, since vLLM sends it to its workers."""

    def __init__(self, settings: dict[str, Any] | None = None) -> None:
        if settings is None:
            raise ValueError("qdsl serves a model that is quantized already; write one with `qdsl convert`")
        super().__init__()
        self.settings = settings
        self.plain = set(settings.get("plain") or ())

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "QdslConfig":
        return cls(dict(config))

    @classmethod
    def get_name(cls) -> str:
        return "qdsl"

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        from qdsl.vllm.loading import watch

        watch(self.settings)
        self.plain |= set(hf_to_vllm_mapper.apply_list(sorted(self.plain)))

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from vllm.model_executor.layers.fused_moe import RoutedExperts
        from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

        from qdsl.vllm.experts import QdslMoEMethod
        from qdsl.vllm.linear import QdslLinearMethod
        from qdsl.vllm.loading import watch

        settings = watch(self.settings)
        if isinstance(layer, LinearBase):
            return UnquantizedLinearMethod() if self._is_plain(prefix) else QdslLinearMethod(settings)
        if isinstance(layer, RoutedExperts) and not self._is_plain(prefix):
            return QdslMoEMethod(settings, layer.moe_config)
        return None

    def _is_plain(self, prefix: str) -> bool:
        """Whether the names say so. A wrong answer costs only speed, as every method takes either weight."""
        parent, dot, last = prefix.rpartition(".")
        parts = [parent + dot + part for part in self.packed_modules_mapping.get(last, ())]
        return prefix in self.plain or (bool(parts) and self.plain.issuperset(parts))
