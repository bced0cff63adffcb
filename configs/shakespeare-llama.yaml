# A small Llama that learns Shakespeare letter by letter, on a CPU.
# The text is downloaded once; data.path=FILE trains on a file of yours instead.
extends: shakespeare-char-cpu.yaml
name: shakespeare-llama
model: {name: llama, depth: 4, heads: 4, kv_heads: 2, width: 128, context: 64}
train:
  steps: 1000
  eval_every: 250
