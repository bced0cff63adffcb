"""The config of a run: its top level, and the blocks that belong to the trainer."""

import re
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import Field, field_validator, model_validator

from fastnn.config.arguments import did_you_mean
from fastnn.config.base import Settings
from fastnn.config.scalars import spelling
from fastnn.data.catalog import DataSettings
from fastnn.errors import UserError
from fastnn.nn.objective import LossSettings
from fastnn.optim.settings import AdamWSettings, ConstantSchedule, OptimizerSettings, ScheduleSettings
from fastnn.tasks.metrics import METRICS, metric
from fastnn.tasks.settings import DistillSettings, SampleSettings, TaskSettings
from fastnn.zoo import ModelSettings

MAX_STEPS = 99_999_999  # what a checkpoint folder's eight digits hold
DEFAULT_STEPS = 1000
_MAX_NAME_BYTES = 200  # file systems stop at 255, and the time is added


class EarlyStoppingSettings(Settings):
    patience: int = Field(default=5, ge=1)
    """Stop after this many evaluations in a row without progress in `best_metric`."""
    min_delta: float = Field(default=0.0, ge=0)
    """A gain of this much or less is not progress."""


class TrainSettings(Settings):
    alternatives: ClassVar[tuple[tuple[str, ...], ...]] = (("steps", "epochs"),)

    batch_size: int = Field(default=64, ge=1, le=2**24)
    """Samples in one optimizer step, whatever `accumulate` and the number of ranks are."""
    accumulate: int = Field(default=1, ge=1)
    """Run each batch in this many micro-batches, to save memory."""
    steps: int | None = Field(default=None, ge=1, le=MAX_STEPS)
    """The length of the run in optimizer steps: 1000 unless `epochs` is given."""
    epochs: int | None = Field(default=None, ge=1, le=MAX_STEPS)
    """The length of the run in passes over the training data."""
    clip_norm: float | None = Field(default=None, gt=0)
    """Scale the gradient down to this norm when it is longer."""
    ema_decay: float | None = Field(default=None, gt=0, lt=1)
    """Keep a moving average of the weights, and evaluate and publish that."""
    log_every: int = Field(default=10, ge=1)
    """Steps between lines in metrics.jsonl."""
    eval_every: int | None = Field(default=None, ge=1)
    """Steps between evaluations: 250, or one epoch if `epochs` is given."""
    eval_batch_size: int | None = Field(default=None, ge=1, le=2**24)
    """Samples that each rank evaluates at once: by default, as many as it trains on at once."""
    checkpoint_every: int | None = Field(default=None, ge=1)
    """Steps between checkpoints: `eval_every` by default. A new best evaluation is always saved."""
    keep_checkpoints: int = Field(default=3, ge=1)
    """How many of the newest checkpoints stay, besides the best."""
    best_metric: str = Field(default="loss", examples=list(METRICS))
    """The validation metric that makes a checkpoint the best: any of the task's, or a term that your own task logs."""
    best_mode: Literal["auto", "min", "max"] = "auto"
    """Whether a low or a high `best_metric` is good. `auto` knows the built-in ones, and takes others for losses."""
    threshold: Literal["auto"] | Annotated[float, Field(gt=0, lt=1)] | None = None
    """For two classes or multi-label data: the probability to decide at. `auto` chooses it on the validation set."""
    early_stopping: EarlyStoppingSettings | None = None
    """End the run when `best_metric` stops improving."""
    sample: SampleSettings = Field(default_factory=SampleSettings)
    """The text that a language model writes at each evaluation."""
    tensorboard: bool = False
    """Also write TensorBoard event files, into the run's tensorboard/ folder."""
    loggers: tuple[Literal["mlflow", "wandb", "tensorboard"], ...] = ()
    """Also send metrics to these, through their own clients. One that fails is dropped with a warning."""
    report: bool = True
    """Keep the run's report.html current."""

    def wants_higher(self, name: str) -> bool:
        is_given = name == self.best_metric and self.best_mode != "auto"
        return self.best_mode == "max" if is_given else metric(name).higher_is_better

    @field_validator("best_metric")
    @classmethod
    def _usual_spelling(cls, name: str) -> str:
        return next((each for each in METRICS if spelling(each) == spelling(name)), name)

    @model_validator(mode="after")
    def _consistent(self) -> "TrainSettings":
        if self.accumulate > self.batch_size:
            raise UserError(
                f"a batch of {self.batch_size} cannot be cut into more micro-batches than that", ("accumulate",)
            )
        return self


class ComputeSettings(Settings):
    convolution: Literal["auto", "explicit"] = "auto"
    """`explicit` is our im2col and a GEMM; `auto` takes the fastest form that the device has."""
    attention: Literal["auto", "explicit"] = "auto"
    """`explicit` is batched GEMMs and a softmax; `auto` takes a fused form where there is one."""
    generation: Literal["auto", "turing", "ampere", "ada", "hopper", "blackwell", "blackwell-rtx"] = "auto"
    """Choose kernels as for this generation of GPU, to try its routes on another card."""
    fusion: bool = True
    """Compile the step into fused kernels."""
    recompute: bool = False
    """Keep only each block's input, and run the block again in backward: less memory, more time, the same bits."""
    replay: bool = True
    """Run each step as one CUDA graph."""


class RunConfig(Settings):
    name: str = "run"
    """The run's folder is runs/NAME-DATE-TIME. By default, the config file's name."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """Decides initial weights, the split, the sample order, dropout and augmentation."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""
    precision: Literal["auto", "fp32", "tf32", "bf16", "fp16", "fp8"] = "auto"
    """auto is fp32 on the CPU, bf16 where the GPU has it, and otherwise fp16. fp8 is bf16, with wide layers in FP8."""
    deterministic: bool = True
    """Use only kernels whose results repeat bit for bit."""
    model: ModelSettings
    """A list of layers, a zoo card or your own class."""
    data: DataSettings
    """What to train on."""
    task: TaskSettings | None = None
    """A task of your own, with its own loss."""
    distill: DistillSettings | None = None
    """A teacher to learn from."""
    loss: LossSettings = Field(default_factory=LossSettings)
    """By default cross-entropy, or the mean squared error for regression."""
    optimizer: OptimizerSettings = Field(default_factory=AdamWSettings)
    """How gradients become updates."""
    schedule: ScheduleSettings = Field(default_factory=ConstantSchedule)
    """How the learning rate changes over the run."""
    train: TrainSettings = Field(default_factory=TrainSettings)
    """Batch size, length, evaluation and checkpoints."""
    compute: ComputeSettings = Field(default_factory=ComputeSettings)
    """Switches for comparing the tuned path with the plain one."""

    @model_validator(mode="after")
    def _one_loss(self) -> "RunConfig":
        if self.task and self.loss != LossSettings():
            raise UserError("your task's own `loss` method is what trains: remove this block", ("loss",))
        if not self.task and (name := self.train.best_metric) not in METRICS:
            hint = did_you_mean(name, METRICS) or f" Use one of {', '.join(METRICS)}"
            raise UserError(f"there is no metric `{name}`.{hint}", ("train", "best_metric"))
        return self

    @property
    def code_files(self) -> dict[str, Path]:
        """The user's Python files, by the block that names each."""
        return {block: file for block, settings in self if (file := getattr(settings, "file", None)) is not None}

    @field_validator("name")
    @classmethod
    def _one_folder_name(cls, name: str) -> str:
        if not is_folder_name(name):
            raise ValueError(
                f"a name is part of one folder's name: up to {_MAX_NAME_BYTES} bytes, with no leading dot, no "
                'invisible character and none of / \\ : * ? " < > |. To put the run elsewhere, use --out'
            )
        return name

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9]\d*))?", device.lower()):
            raise ValueError(f"there is no device {device!r}: use auto, cpu, cuda or cuda:N")
        return device.lower()


def is_folder_name(name: str) -> bool:
    allowed = name.isprintable() and not re.search(r'^\.|[/\\:*?"<>|]', name)
    return allowed and len(name.strip().encode()) > 0 and len(name.encode()) <= _MAX_NAME_BYTES
