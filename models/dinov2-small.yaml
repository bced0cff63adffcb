description: DINOv2, small
architecture: dinov2
settings: {depth: 12, heads: 6, width: 384}
counted_for: {input_shape: [3, 224, 224], outputs: 1000}
