"""The `quantization_config` of a model in one of qdsl's formats."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from transformers.quantizers.auto import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from qdsl.api.formats import Format
from qdsl.checkpoints.own_kind import METHOD, Settings
from qdsl.nn.linear import Spec, as_format, as_formats


@register_quantization_config(METHOD)
class QdslConfig(QuantizationConfigMixin):
    """Has `from_pretrained` quantize a model as it loads it. The arguments are those of `qdsl.nn.swap`."""

    def __init__(
        self,
        weights: Spec,
        activations: Spec | None = None,
        *,
        skip: Sequence[str] = (),
        layers: Mapping[str, Spec] | None = None,
    ) -> None:
        self.quant_method = METHOD  # type: ignore[assignment]
        self.skip, self.layers = skip, as_formats(layers)
        self.settings = Settings(
            list(dict.fromkeys([as_format(weights), *self.layers.values()])),
            None if activations is None else as_format(activations),
        )

    @property
    def weights(self) -> Format:
        return self.settings.formats[0]

    @property
    def activations(self) -> Format | None:
        return self.settings.activations

    @classmethod
    def of(cls, settings: Settings) -> "QdslConfig":
        config = cls(settings.formats[0])
        config.settings = settings
        return config

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        config = cls.of(Settings.parse(config_dict))
        return (config, kwargs) if return_unused_kwargs else config

    def to_dict(self) -> dict[str, Any]:
        return self.settings.to_dict()

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self.to_dict().items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, QdslConfig) and vars(self) == vars(other)
