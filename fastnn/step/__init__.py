"""Record a step once, fuse it, and replay it."""
