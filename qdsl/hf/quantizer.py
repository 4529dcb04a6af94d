"""The quantizer, through which transformers calls qdsl as it loads and saves a model."""

from typing import Any

from torch import Tensor
from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.base import HfQuantizer

from qdsl.api.formats import Format
from qdsl.checkpoints.own_kind import METHOD
from qdsl.errors import QdslError
from qdsl.hf import saving
from qdsl.hf.config import QdslConfig
from qdsl.hf.loading import Loading
from qdsl.nn.holders import QuantizedWeight
from qdsl.nn.plain_models import PlainModel


@register_quantizer(METHOD)
class QdslQuantizer(HfQuantizer):
    is_trainable = is_compileable = True  # it is adapters that train

    def __init__(self, quantization_config: QdslConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self.quantization_config: QdslConfig = quantization_config
        self._loading: Loading | None = None
        self._saved_with: list[Any] = []  # the model's conversions, once saving has taken them over

    @classmethod
    def adopt(cls, model: Any, weights: Format) -> None:
        """Makes `save_pretrained` work on a model that `swap` or `load` has quantized."""
        if not isinstance(getattr(model, "hf_quantizer", None), cls):
            model.hf_quantizer = cls(QdslConfig(weights))

    def update_attn_implementation(self, config: Any) -> Any:
        """Names the files of the weights. No other call comes before transformers looks for them."""
        if self.pre_quantized and (name := self.quantization_config.settings.weights_file):
            config.transformers_weights = name
        return config

    update_tp_plan = update_attn_implementation  # as it is called in release 5.17

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Any = None, **_: Any
    ) -> None:
        if getattr(model.config, "distributed_config", None):
            raise QdslError("qdsl's layers take a device_map, and no distributed_config; vLLM shards them")
        vars(model.config).pop("transformers_weights", None)
        self._loading = Loading(model, self.quantization_config, checkpoint_files or [], self.pre_quantized)

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        if self._loading:
            self._loading.withhold(weight_conversions)
        return weight_conversions

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return (self._loading.sizes if self._loading else {}).get(param_name, param.element_size())

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        loading, self._loading = self._loading, None
        if loading:
            loading.finish()

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        for holder in model.modules():
            if isinstance(holder, QuantizedWeight):
                holder.allow_save_pretrained()
        if getattr(model, "_hf_peft_config_loaded", False):  # then the adapters alone are saved
            return None, {}
        # transformers would convert the keys once more, which are those of the files already.
        self._saved_with = self._saved_with or [getattr(model, "_weight_conversions", None)]
        model._weight_conversions = self._saved_with[0]
        tensors, settings = saving.stored_form(model)
        model._weight_conversions = []
        vars(model.config).pop("quantization_config", None)
        if settings.formats:
            model.config.quantization_config = self.quantization_config = QdslConfig.of(settings)
        return tensors, {}

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        PlainModel(model).dequantize()
        return model
