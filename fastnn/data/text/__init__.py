"""Text and token shards, for language models."""
