"""Progress, on standard error: a bar on a terminal, and plain lines anywhere else."""

import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from fastnn.tasks.metrics import metric
from fastnn.terminal import escaped

_LINE_SECONDS = 5.0


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest:02d} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60:02d} min"


def metrics_text(metrics: Mapping[str, float]) -> str:
    forms = {name: ".4f" if name == "loss" else ".2%" if metric(name).is_share else ".4g" for name in metrics}
    return ", ".join(f"{name} {value:{forms[name]}}" for name, value in metrics.items())


class Progress:
    """A closed terminal or pipe does not end a run."""

    def __init__(self, step: int, total: int) -> None:
        self.total, self._bar = total, self._make_bar(step, total)
        self._next_line = time.monotonic() + 1

    @staticmethod
    def _make_bar(step: int, total: int) -> Any:
        if not (sys.stderr and sys.stderr.isatty()):
            return None
        from tqdm import tqdm

        form = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}{postfix}"
        return tqdm(total=total, initial=step, bar_format=form, dynamic_ncols=True, miniters=1, leave=False)

    def advance(self, step: int, loss: float, lr: float, step_seconds: float | None) -> None:
        if self._bar is None and time.monotonic() < self._next_line:
            return
        text = f"loss {loss:.4f}, lr {lr:.2e}"
        if step_seconds:
            text += f", {step_seconds * 1000:,.2f} ms/step, {duration((self.total - step) * step_seconds)} left"
        if self._bar is None:
            self._next_line = time.monotonic() + _LINE_SECONDS
            self.say(f"step {step}/{self.total}: {text}")
            return
        with suppress(OSError):
            self._bar.set_postfix_str(text, refresh=False)
            self._bar.update(step - self._bar.n)

    def say(self, text: str) -> None:
        text = escaped(text)
        with suppress(OSError):
            if self._bar is None:
                print(text, file=sys.stderr, flush=True)
            else:
                self._bar.write(text, file=sys.stderr)

    def close(self) -> None:
        if self._bar is not None:
            with suppress(OSError):
                self._bar.close()
