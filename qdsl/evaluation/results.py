"""The figures of an evaluation. Each `_error` is a standard error."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Result:
    format: str
    bits_per_weight: float  # all that is stored: scales, zero points and padding too
    snr_db: float
    perplexity: float
    kl_divergence: float  # from the original's predictions, in nats a token
    layer_snr_db: dict[str, float]
    rounded_twice: int = 0  # the layers of a quantized checkpoint whose values the format cannot hold
    method: str = "nearest"
    model_bits_per_weight: float = 0  # of all the parameters, quantized or not
    perplexity_error: float = 0  # paired with the original's
    kl_error: float = 0
    # For each of the report's results in order, that of the difference between its divergence and this one.
    paired_kl_errors: list[float] = field(default_factory=list)
    unreached: list[str] = field(default_factory=list)  # the layers that calibration's text never reached


@dataclass(frozen=True)
class Report:
    model: str
    activations: str | None
    tokens: int  # that were predicted
    context: int
    parameters: int
    quantized_parameters: int
    original_bits_per_weight: float
    original_perplexity: float
    results: list[Result]
    original_model_bits_per_weight: float = 0
    kv: str | None = None
    layers: dict[str, str] = field(default_factory=dict)  # the formats of `--layer`, by glob
    calibration: dict[str, object] | None = None
    sees_later_tokens: list[str] = field(default_factory=list)  # the formats of activations that do
