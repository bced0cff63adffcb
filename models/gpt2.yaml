description: GPT-2 small
architecture: gpt
settings: {depth: 12, heads: 12, width: 768, context: 1024}
counted_for: {input_shape: [1024], outputs: 50257}
