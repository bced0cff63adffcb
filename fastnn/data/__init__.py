"""Data sets: from the user's files to batches on the device."""
