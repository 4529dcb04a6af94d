"""Calibration: GPTQ's error feedback for any format, on a model and a text."""

from qdsl.calibration.gguf_models import calibrate_gguf
from qdsl.calibration.layers import check_calibration
from qdsl.calibration.models import calibrate_model, calibrate_source
from qdsl.checkpoints.calibrated import Gptq

__all__ = ["Gptq", "calibrate_gguf", "calibrate_model", "calibrate_source", "check_calibration"]
