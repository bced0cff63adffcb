"""What a run's evaluations have shown so far. Checkpoints store it, so a resumed run keeps its best."""

from dataclasses import dataclass, field, replace
from typing import Self

from fastnn.trainer.settings import TrainSettings


@dataclass(frozen=True)
class EvalHistory:
    evaluated_step: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)  # of the last evaluation
    best_step: int | None = None  # by `best_metric`
    best: dict[str, float] = field(default_factory=dict)  # the lowest loss and the highest accuracy, each of any step
    to_beat: float | None = None  # `best_metric` when it last made progress
    stalls: int = 0  # evaluations since then

    def after(self, step: int, metrics: dict[str, float], settings: TrainSettings) -> Self:
        name, value = settings.best_metric, metrics[settings.best_metric]
        ranked = {key: new for key, new in metrics.items() if key in ("loss", "accuracy")}
        best = self.best | {key: new for key, new in ranked.items() if _gain(key, new, self.best.get(key)) > 0}
        margin = settings.early_stopping.min_delta if settings.early_stopping else 0
        progress = _gain(name, value, self.to_beat) > margin
        return replace(
            self,
            evaluated_step=step,
            metrics=metrics,
            best_step=step if _gain(name, value, self.best.get(name)) > 0 else self.best_step,
            best=best,
            to_beat=value if progress else self.to_beat,
            stalls=0 if progress else self.stalls + 1,
        )

    def without_best(self) -> "EvalHistory":
        return EvalHistory(self.evaluated_step, self.metrics)

    def is_stalled(self, settings: TrainSettings) -> bool:
        return settings.early_stopping is not None and self.stalls >= settings.early_stopping.patience


def _gain(metric: str, new: float, old: float | None) -> float:
    if old is None:
        return float("inf")
    return old - new if metric == "loss" else new - old
