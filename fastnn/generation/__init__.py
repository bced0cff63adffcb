"""Next tokens from a language model: the KV-cached decoder, sampling and beam search."""
