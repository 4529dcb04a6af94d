"""The plugin for vLLM, which calls `register` in each of its processes.

Neither this module nor `config` imports the rest of qdsl, which waits for a model of qdsl's own kind.
"""


def register() -> None:
    from vllm.model_executor.layers.quantization import register_quantization_config

    from qdsl.vllm.config import QdslConfig

    register_quantization_config("qdsl")(QdslConfig)
