# ResNet-18 on CIFAR-10, for a GPU. The data is downloaded once; data.path=FOLDER reads a copy of yours.
# This recipe has not been run on its real data, so it quotes no result.
name: cifar10-resnet
model: {name: resnet18, stem: small, zero_init_residual: true}
data:
  type: cifar10
  augment: {crop_padding: 4, padding_mode: reflect, flip: true, erase: 0.5}
loss: {label_smoothing: 0.1}
optimizer: {type: sgd, lr: 0.4, momentum: 0.9, nesterov: true, weight_decay: 5e-4}
schedule: {type: cosine, warmup_fraction: 0.1}
train:
  batch_size: 512
  epochs: 50
  best_metric: accuracy
