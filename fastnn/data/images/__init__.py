"""Images: published sets and folders of photos."""
