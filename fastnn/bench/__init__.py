"""`fastnn bench`: the trainer's own step, timed, beside PyTorch's."""
