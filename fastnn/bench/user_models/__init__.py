"""Models as their users write them. The peer runs the same files, with `torch` in place of `fastnn`."""
