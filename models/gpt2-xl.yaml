description: GPT-2 XL
architecture: gpt
settings: {depth: 48, heads: 25, width: 1600, context: 1024}
counted_for: {input_shape: [1024], outputs: 50257}
