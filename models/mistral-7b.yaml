description: Mistral 7B, with a sliding window
architecture: llama
settings:
  {depth: 32, heads: 32, kv_heads: 8, width: 4096, mlp_width: 14336, context: 8192,
   window: 4096, tied: false}
counted_for: {input_shape: [8192], outputs: 32000}
