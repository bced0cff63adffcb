description: GPT-2 medium
architecture: gpt
settings: {depth: 24, heads: 16, width: 1024, context: 1024}
counted_for: {input_shape: [1024], outputs: 50257}
