# Fine-tune DINOv2 on your images: data.path=FOLDER, with a folder for each class.
# data.size may be any multiple of 14. With few images, train the head alone: model.freeze='["*"]'.
name: finetune-dinov2
model: {pretrained: "hf:facebook/dinov2-small", drop_path: 0.1}
data:
  type: image_folder
  path: data/images
  augment: {resized_crop: [0.6, 1], flip: true}
optimizer:
  type: adamw
  lr: 2e-5  # its features do not survive a higher rate
  weight_decay: 0.05
  groups: [{match: head, lr_scale: 50}]
schedule: {type: cosine, warmup_fraction: 0.1}
train:
  batch_size: 32
  epochs: 5
  clip_norm: 1.0
  best_metric: accuracy
