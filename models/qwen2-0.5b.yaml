description: Qwen2 and Qwen2.5, 0.5B
architecture: llama
settings:
  {depth: 24, heads: 14, kv_heads: 2, width: 896, mlp_width: 4864, context: 2048,
   qkv_bias: true, rope_base: 1000000, norm_eps: 1.0e-6}
counted_for: {input_shape: [2048], outputs: 151936}
