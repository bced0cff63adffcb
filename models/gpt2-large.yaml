description: GPT-2 large
architecture: gpt
settings: {depth: 36, heads: 20, width: 1280, context: 1024}
counted_for: {input_shape: [1024], outputs: 50257}
