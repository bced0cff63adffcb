"""Ways from one rate to another, as `progress` goes from 0 to 1."""

import math


def half_cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


def straight_line(start: float, end: float, progress: float) -> float:
    return start + (end - start) * progress
