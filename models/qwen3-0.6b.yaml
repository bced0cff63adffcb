description: Qwen3, 0.6B
architecture: llama
settings:
  {depth: 28, heads: 16, kv_heads: 8, width: 1024, head_width: 128, mlp_width: 3072, context: 2048,
   qk_norm: true, rope_base: 1000000, norm_eps: 1.0e-6}
counted_for: {input_shape: [2048], outputs: 151936}
