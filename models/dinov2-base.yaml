description: DINOv2, base
architecture: dinov2
settings: {depth: 12, heads: 12, width: 768}
counted_for: {input_shape: [3, 224, 224], outputs: 1000}
