"""What a run's evaluations have shown so far. Checkpoints store it, so a resumed run keeps its best."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from fastnn.errors import UserError
from fastnn.trainer.settings import TrainSettings


@dataclass(frozen=True)
class EvalHistory:
    evaluated_step: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)  # of the last evaluation
    best_step: int | None = None  # by `best_metric`
    best: dict[str, float] = field(default_factory=dict)  # the best of each metric, each of any step
    to_beat: float | None = None  # `best_metric` when it last made progress
    stalls: int = 0  # evaluations since then
    thresholds: list[float] = field(default_factory=list)  # that the last evaluation decided by

    def after(
        self, step: int, metrics: dict[str, float], settings: TrainSettings, thresholds: Sequence[float] = ()
    ) -> Self:
        def gain(metric: str, old: float | None) -> float:
            if old is None:
                return float("inf")
            return metrics[metric] - old if settings.wants_higher(metric) else old - metrics[metric]

        if (name := settings.best_metric) not in metrics:
            raise UserError(
                f"the validation set gives no {name}, but {', '.join(metrics)}: choose one of those",
                ("train", "best_metric"),
            )
        margin = settings.early_stopping.min_delta if settings.early_stopping else 0
        progress = gain(name, self.to_beat) > margin
        return replace(
            self,
            evaluated_step=step,
            metrics=metrics,
            best_step=step if gain(name, self.best.get(name)) > 0 else self.best_step,
            best=self.best | {key: new for key, new in metrics.items() if gain(key, self.best.get(key)) > 0},
            to_beat=metrics[name] if progress else self.to_beat,
            stalls=0 if progress else self.stalls + 1,
            thresholds=list(thresholds),
        )

    def without_best(self) -> "EvalHistory":
        return EvalHistory(self.evaluated_step, self.metrics, thresholds=self.thresholds)

    def is_stalled(self, settings: TrainSettings) -> bool:
        return settings.early_stopping is not None and self.stalls >= settings.early_stopping.patience
