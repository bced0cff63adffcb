"""One file a command: its arguments and its printing. Heavy imports go inside the functions."""
