# Fine-tune DistilGPT2 on Tiny Shakespeare.
# The text is downloaded once; data.path=FILE trains on a file of yours instead.
name: finetune-distilgpt2
model: {pretrained: "hf:distilbert/distilgpt2", context: 256}
data:
  type: text
  corpus: tiny_shakespeare
optimizer: {type: adamw, lr: 1e-4, weight_decay: 0.01}
schedule: {type: cosine, warmup_steps: 5}
train:
  batch_size: 16
  steps: 300
  clip_norm: 1.0
  eval_every: 100
  keep_checkpoints: 1
  sample: {prompt: "ROMEO:\n", max_tokens: 60}
