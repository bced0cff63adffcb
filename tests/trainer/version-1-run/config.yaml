name: version-1
seed: 0
device: cpu
precision: fp32
deterministic: true
model:
  layers:
    - conv2d:
        out_channels: 8
        kernel_size: 3
        stride: 2
        padding: 1
        bias: false
    - batch_norm2d
    - relu
    - flatten
    - dropout:
        p: 0.2
    - linear:
        out_features: 10
  file: null
  pretrained: null
  freeze: []
data:
  size: null
  mean: null
  std: null
  augment:
    crop_padding: 1
    padding_mode: zeros
    resized_crop: null
    flip: false
    color_jitter: 0.0
    hue: 0.0
    erase: 0.0
    erase_area: [0.02, 0.33]
    mixup: 0.0
    cutmix: 0.0
    mix_probability: 1.0
  type: digits
loss:
  type: auto
  label_smoothing: 0.0
  class_weights: null
optimizer:
  lr: 0.01
  weight_decay: 0.01
  decay_all: false
  groups: []
  clip_value: null
  lookahead: null
  betas: [0.9, 0.999]
  eps: 1.0e-08
  type: adamw
schedule:
  warmup_steps: 2
  min_lr: 0.0
  type: cosine
train:
  batch_size: 16
  accumulate: 1
  steps: 8
  clip_norm: 1.0
  ema_decay: 0.7
  log_every: 1
  eval_every: 4
  eval_batch_size: 128
  checkpoint_every: 2
  keep_checkpoints: 1
  best_metric: loss
  early_stopping: null
  sample:
    prompt: null
    max_tokens: 100
    temperature: 0.8
  tensorboard: false
  report: false
compute:
  convolution: auto
  attention: auto
  fusion: true
  replay: true
