"""vLLM's Qwen3-Next insists on experts, whose kernels are in its compiled library."""

from vllm.model_executor.models.qwen3_next import Qwen3NextForCausalLM


class DenseQwen3Next(Qwen3NextForCausalLM):
    def set_moe_parameters(self):
        self.num_moe_layers = 0
