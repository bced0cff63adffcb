# A small Vision Transformer on CIFAR-10, for a GPU. With so few images, it needs strong augmentation and many epochs.
# This recipe has not been run on its real data, so it quotes no result.
name: cifar10-vit
model: {name: vit-tiny, patch: 4, depth: 9}
data:
  type: cifar10
  augment:
    crop_padding: 4
    padding_mode: reflect
    flip: true
    color_jitter: 0.4
    hue: 0.05
    erase: 0.25
    mixup: 0.8
    cutmix: 1.0
loss: {label_smoothing: 0.1}
optimizer: {type: adamw, lr: 1e-3, weight_decay: 0.05}
schedule: {type: cosine, warmup_fraction: 0.05, min_lr: 1e-5}
train:
  batch_size: 512
  epochs: 300
  clip_norm: 1.0
  best_metric: accuracy
