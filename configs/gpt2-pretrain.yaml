# GPT-2 small from scratch, on 10 billion tokens in nanoGPT or llm.c shards: data.path=FOLDER.
# `fastnn prepare TEXT --tokenizer hf:openai-community/gpt2 --out data/tokens` makes shards from text.
# This recipe has not been run on its real data, so it quotes no result.
name: gpt2-pretrain
model: {name: gpt2, dropout: 0.0}
data:
  type: tokens
  path: data/tokens
  tokenizer: hf:openai-community/gpt2
  val_tokens: 10485760
optimizer: {type: adamw, lr: 6e-4, betas: [0.9, 0.95], weight_decay: 0.1}
schedule: {type: cosine, warmup_steps: 700, min_lr: 6e-5}
train:
  batch_size: 512  # of 1,024 tokens
  accumulate: 32  # 16 samples at a time: raise it if memory runs out, lower it with several GPUs
  steps: 19073
  clip_norm: 1.0
  eval_every: 500
