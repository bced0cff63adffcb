# ResNet-18 for Fashion-MNIST, for a GPU. Crops, flips and erasing are done on the device, inside the step.
name: fashion-resnet
model: {name: resnet18, stem: small}
data:
  type: fashion_mnist
  augment: {crop_padding: 2, flip: true, erase: 0.25}
loss: {type: cross_entropy, label_smoothing: 0.1}
optimizer: {type: sgd, lr: 0.15, momentum: 0.9, nesterov: true, weight_decay: 5e-4}
schedule: {type: cosine, warmup_steps: 400}
train:
  batch_size: 256
  epochs: 26
  eval_every: 1170 # 5 epochs
  best_metric: accuracy
