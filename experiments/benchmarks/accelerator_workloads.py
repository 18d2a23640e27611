"""The decoding workloads of the accelerator benchmark and the compile report."""

import dataclasses

import numpy as np

LLAMA_3 = "vocab_size=128256, num_attention_heads=32, num_key_value_heads=8, rope_theta=500000.0"
ARCHITECTURES = {
    "1b": f"llama({LLAMA_3}, hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, "
    "max_position_embeddings=8192, tie_word_embeddings=True)",
    "8b": f"llama({LLAMA_3}, hidden_size=4096, intermediate_size=14336, num_hidden_layers=32, "
    "max_position_embeddings=8192)",
    "qwen3_8b": "qwen3(hidden_size=4096, intermediate_size=12288, num_hidden_layers=36, "
    "num_key_value_heads=8, max_position_embeddings=40960, rope_theta=1000000.0)",
    "gemma3_4b": "gemma3_text(hidden_size=2560, intermediate_size=10240, num_hidden_layers=34, "
    "sliding_window=1024, rope_scaling={'rope_type': 'linear', 'factor': 8.0})",
    "gpt2_large": "gpt2(n_layer=36, n_embd=1280, n_head=20)",
    "tiny": "llama(vocab_size=512, hidden_size=32, intermediate_size=32, num_hidden_layers=1, "
    "num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=8192)",
}


@dataclasses.dataclass(frozen=True)
class Workload:
    """With `num_prompts`, prompts and outputs vary in length. Otherwise it is one even batch."""

    architecture: str
    decoder: str
    batch_size: int
    prompt_tokens: int = 128
    new_tokens: int = 256
    num_prompts: int | None = None

    def sample_lengths(self) -> tuple[np.ndarray, np.ndarray]:
        """The number of tokens of each prompt and of each output.

        Uneven prompts are log-uniform from 16 tokens, and uneven outputs are geometric with a mean
        of a quarter of `new_tokens`, at which they are truncated.
        """
        if self.num_prompts is None:
            return np.full(self.batch_size, self.prompt_tokens), np.full(
                self.batch_size, self.new_tokens
            )
        random = np.random.default_rng(0)
        logs = random.uniform(np.log(16), np.log(self.prompt_tokens), self.num_prompts)
        outputs = random.geometric(4 / self.new_tokens, self.num_prompts)
        return np.exp(logs).round().astype(int), np.minimum(outputs, self.new_tokens)


WORKLOADS = {
    "1b_greedy_1": Workload("1b", "greedy", 1),
    "1b_top_p_256": Workload("1b", "top_p(0.95)", 256),
    "1b_long_prompts_16": Workload("1b", "greedy", 16, prompt_tokens=2048),
    "1b_beam_16": Workload("1b", "beam(4)", 16),
    "1b_contrastive_16": Workload("1b", "contrastive_search(k=4)", 16),
    "1b_uneven_256": Workload("1b", "top_p(0.95)", 256, 1024, 512, num_prompts=1024),
    "8b_greedy_1": Workload("8b", "greedy", 1),
    "8b_greedy_64": Workload("8b", "greedy", 64),
    "8b_beam_16": Workload("8b", "beam(4)", 16),
    "qwen3_8b_greedy_1": Workload("qwen3_8b", "greedy", 1),
    "gemma3_4b_greedy_1": Workload("gemma3_4b", "greedy", 1),
    "gpt2_large_beam_16": Workload("gpt2_large", "beam(4)", 16),
    "gpt2_large_top_p_64": Workload("gpt2_large", "top_p(0.95)", 64),
}
