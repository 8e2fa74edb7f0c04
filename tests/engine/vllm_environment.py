"""What every process of these tests needs before it makes a vLLM configuration."""

VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # which needs nvcc
    # Or if DeepGEMM is installed, even Triton's block FP8 rounds its scales to powers of two.
    "VLLM_USE_DEEP_GEMM_E8M0": "0",
}


def register_models():
    """Otherwise vLLM starts another Python to inspect the class."""
    from vllm import ModelRegistry
    from vllm.model_executor.models.deepseek_v2 import DeepseekV3ForCausalLM
    from vllm.model_executor.models.gpt_oss import GptOssForCausalLM
    from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM

    for model in (DeepseekV3ForCausalLM, GptOssForCausalLM, Qwen3MoeForCausalLM):
        ModelRegistry.register_model(model.__name__, model)
