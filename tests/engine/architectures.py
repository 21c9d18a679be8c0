"""Configurations that between them reach every branch of the fused and the generic model."""

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 10_000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 1024,
}
FUSED = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama3": ("llama", {"rope_parameters": LLAMA3_ROPE, "num_key_value_heads": 1}),
    "mistral": ("mistral", {"sliding_window": 37}),
    "qwen2": (
        "qwen2",
        {
            "use_sliding_window": True,
            "sliding_window": 50,
            "max_window_layers": 1,
            "rope_parameters": YARN_ROPE,
        },
    ),
    "qwen3": ("qwen3", {"head_dim": 32}),
}
GENERIC = {
    "gpt2": ("gpt2", {"num_key_value_heads": 4}),
    "gpt_neox": ("gpt_neox", {"num_key_value_heads": 4}),
    "phi3": ("phi3", {"sliding_window": 37}),
    "gemma3": ("gemma3_text", {"sliding_window": 37}),
    "llama-with-biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
}
