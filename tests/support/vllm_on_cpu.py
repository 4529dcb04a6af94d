"""vLLM's Python on a CPU, in a process of its own: its configs, models, loaders and layers, but no attention.

Its arguments are a folder, which has a list of jobs and gets the results, its rank and the number of ranks.
"""

import importlib.abc
import importlib.machinery
import json
import os
import re
import sys
import traceback
import types
from pathlib import Path
from unittest.mock import Mock, patch

import torch

# What vLLM imports, and never calls here.
ABSENT = "xgrammar", "llguidance", "openai_harmony", "oss_harmony", "mistral_common", "cv2", "torchvision"
TOKENS = 6


def _placeholder(_, name):
    if name.startswith("_"):
        raise AttributeError(name)
    return _Placeholder(name, (), {"__get_pydantic_core_schema__": classmethod(lambda *_: {"type": "any"})})


class _Placeholder(type):
    __getattr__ = _placeholder


class _Hollow(types.ModuleType):
    __getattr__ = _placeholder


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        return (
            importlib.machinery.ModuleSpec(name, self, is_package=True)
            if name.split(".")[0] in ABSENT
            else None
        )

    def create_module(self, spec):
        return _Hollow(spec.name)

    def exec_module(self, module):
        pass


def prepare():
    """Stands in for all that needs vLLM's compiled code."""
    import transformers.image_processing_utils
    import transformers.processing_utils  # noqa: F401 (they must find torchvision absent)

    sys.meta_path.append(_Finder())
    torch.accelerator.empty_cache = lambda: None
    torch.cpu._is_amx_tile_supported = lambda: False
    from vllm.model_executor.layers import utils
    from vllm.model_executor.layers.fused_moe import config
    from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as plain_experts
    from vllm.model_executor.models import registry
    from vllm.platforms import current_platform

    registry._run_in_subprocess = lambda function: function()
    plain_experts.select_unquantized_moe_backend = lambda **_: (None, None)
    plain_experts.UnquantizedFusedMoEMethod.process_weights_after_loading = lambda *_: None
    config.current_platform = Mock(
        wraps=current_platform, is_cuda_alike=lambda: True
    )  # for experts with no gate
    communicator = "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"
    type(current_platform).get_device_communicator_cls = classmethod(lambda _: communicator)
    utils.dispatch_cpu_unquantized_gemm = lambda layer, **_: setattr(
        layer, "cpu_linear", torch.nn.functional.linear
    )


def inputs(width, dtype):
    return torch.randn(TOKENS, width, generator=torch.Generator().manual_seed(width)).to(dtype)


def routing(experts, chosen):
    scores = inputs(experts, torch.float32).softmax(-1).topk(chosen)
    return scores.values, scores.indices.int()


def load(job, rank, ranks, store):
    import vllm.distributed
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import get_model

    options = {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 32} | job.get(
        "options", {}
    )
    config = EngineArgs(model=job["folder"], tensor_parallel_size=ranks, **options).create_engine_config()
    with set_current_vllm_config(config):
        if not torch.distributed.is_initialized():
            vllm.distributed.init_distributed_environment(ranks, rank, f"file://{store}", rank, "gloo")
            vllm.distributed.initialize_model_parallel(ranks, 1)
        return get_model(vllm_config=config), config


def layers(model):
    """What each layer computes on this rank: a linear layer's weight, and the experts' sum over the ranks."""
    from vllm.distributed import tensor_model_parallel_all_reduce
    from vllm.model_executor.layers.fused_moe import RoutedExperts
    from vllm.model_executor.layers.linear import LinearBase

    found = {}
    for name, layer in model.named_modules():
        if isinstance(layer, LinearBase) and "conv1d" not in name:
            width = getattr(layer, "input_size_per_partition", layer.input_size)
            x = torch.cat([torch.eye(width, dtype=layer.params_dtype), inputs(width, layer.params_dtype)])
            found[name] = layer.quant_method.apply(layer, x, layer.bias)
        elif isinstance(layer, RoutedExperts) and hasattr(layer, "experts"):
            x = inputs(layer.hidden_size, layer.params_dtype)
            y = layer.forward_modular(x, *routing(layer.global_num_experts, layer.top_k))
            found[name] = tensor_model_parallel_all_reduce(y.float())
    return found


def run(job, *where):
    # With a simulated target, layers prepack as they do on a GPU.
    with patch("qdsl.nn.holders.find_backend", return_value=Mock(simulated=job.get("prepacks"), device=None)):
        model, config = load(job, *where)
    tensors = {each.untyped_storage().data_ptr(): each for each in (*model.parameters(), *model.buffers())}
    result = {
        "layers": layers(model),
        "quantized": [
            name for name, each in model.named_modules() if type(each).__module__.startswith("qdsl.nn")
        ],
        "prepacked": any("prepacked" in name for name, _ in model.named_buffers()),
        "bytes": sum(
            each.untyped_storage().nbytes() for each in tensors.values() if each.dtype == torch.uint8
        ),
    }
    if job.get("compile"):
        result["compiled"] = compiled(model, config)
    return result


def compiled(model, config):
    """The first MLP's results for several numbers of tokens, eager and from one graph of vLLM's compiler."""
    from vllm.compilation.decorators import support_torch_compile
    from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
    from vllm.config import CompilationMode, set_current_vllm_config
    from vllm.forward_context import set_forward_context

    mlp = next(each for name, each in model.named_modules() if re.search(r"\.mlp$", name))

    @support_torch_compile
    class Block(torch.nn.Module):
        def __init__(self, *, vllm_config, prefix=""):
            super().__init__()
            self.mlp = mlp

        def forward(self, x: torch.Tensor):
            return self.mlp(x)

    config.compilation_config.mode, config.compilation_config.backend = (
        CompilationMode.VLLM_COMPILE,
        "inductor",
    )
    config.compilation_config.set_splitting_ops_for_v1(config.parallel_config.all2all_backend)
    config.compilation_config.compile_sizes = []
    config._set_compile_ranges()
    FixFunctionalizationPass.__call__ = lambda *_: None  # it rewrites vLLM's own kernels
    passes = config.compilation_config.pass_config
    passes.fuse_norm_quant = passes.fuse_act_quant = False  # which only a GPU has
    x = inputs(config.model_config.get_hidden_size(), config.model_config.dtype)
    with set_current_vllm_config(config), set_forward_context(None, config):
        block = Block(vllm_config=config)
        return [(block(x[:count]), mlp(x[:count])) for count in (TOKENS, 1, 3)]


def main(folder, rank, ranks):
    prepare()
    results = []
    for job in json.loads((folder / "jobs.json").read_text()):
        try:
            with torch.no_grad():
                results.append(run(job, rank, ranks, folder / "store"))
        except Exception:
            results.append({"error": traceback.format_exc()})
    torch.save(results, folder / f"{rank}.pt")
    os._exit(0)  # gloo's threads would wait for each other


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
