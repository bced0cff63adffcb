# Fine-tune SmolLM2 on your own conversations, with LoRA: give data.path=FILE.
# Then talk to the result with `fastnn chat`.
# To try it, examples/shakespeare_chats.py makes such a file.
name: finetune-chat
model:
  pretrained: "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
  lora: {rank: 16, alpha: 32}
data:
  type: chat
  path: chats.jsonl
  val_fraction: 0.05
optimizer: {type: adamw, lr: 5e-4, weight_decay: 0.0}
schedule: {type: cosine, warmup_steps: 3}
train:
  batch_size: 8
  epochs: 3
  clip_norm: 1.0
  sample: {max_tokens: 60}
