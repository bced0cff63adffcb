"""A model and its preprocessing, from a run, a checkpoint, a published model or a PEFT adapter."""

import copy
import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, cast

import numpy as np

from fastnn import cuda, nn
from fastnn.config import own_code, validate
from fastnn.core import arrays
from fastnn.core.backend import Backend, get_backend
from fastnn.core.op import Spec
from fastnn.data import hub, load_preprocessor, published_preprocessor
from fastnn.data.base import DataInfo, Preprocessor
from fastnn.data.text import tokenizers
from fastnn.errors import UserError
from fastnn.files import JsonObject
from fastnn.nn.objective import LossSettings
from fastnn.step.options import Compute, Precision, choose_precision
from fastnn.tasks import Task, build_task
from fastnn.tasks.fitting import with_own_loss
from fastnn.tasks.own import build_own_task
from fastnn.tasks.settings import TaskSettings
from fastnn.trainer.checkpoint import find_checkpoint, is_checkpoint, read_checkpoint
from fastnn.zoo import ModelSettings, build_model, model_needs, peft, resolve_model
from fastnn.zoo.base_model import with_its_base
from fastnn.zoo.lora import merge_adapters
from fastnn.zoo.placement import MisfitError, Placement
from fastnn.zoo.published import open_published
from fastnn.zoo.published.pooling import Pooling, read_pooling
from fastnn.zoo.published.weights import published_weights
from fastnn.zoo.shapes import symbolic_input

logger = logging.getLogger("fastnn")


@dataclass(frozen=True)
class Trained:
    """A model in evaluation mode, with all that is needed to use it."""

    model: nn.Module
    info: DataInfo
    preprocessor: Preprocessor
    settings: ModelSettings
    config: JsonObject  # of its run; a published model has only the `model` block
    end_of_text: tuple[int, ...] = ()
    compute: Compute = Compute()  # noqa: RUF009 - it is frozen
    thresholds: tuple[float, ...] = ()  # that validation chose
    own_task: Task | None = None  # the user's
    has_head: bool = True  # otherwise its head is zeros, and only its embeddings mean anything
    pooling: Pooling | None = None  # of a text encoder with no head

    @property
    def backend(self) -> Backend:
        return next(self.model.parameters()).backend

    @property
    def context(self) -> int:
        """The most tokens that it reads. A published model keeps its own, however short the rows it was tuned on."""
        published = self.settings.pretrained and getattr(self.preprocessor.tokenizer, "companions", None)
        return max(self.info.input_shape[0], self.settings.options.get("context", 0) if published else 0)

    def task(self, threshold: float | None = None) -> Task:
        """What reads its outputs. `threshold` takes the place of the run's."""
        loss = validate(LossSettings, self.config.get("loss", {}), ("loss",))
        stored = self.config.get("train", {}).get("threshold")
        stored = (self.thresholds or None) if stored == "auto" else stored
        task = build_task(self.info, self.preprocessor, loss, stored if threshold is None else threshold)
        if not self.config.get("task"):
            return task
        own = self.own_task or build_own_task(validate(TaskSettings, self.config["task"], ("task",)), self.info)
        return with_own_loss(task, own, self.model, {"input": cast(Spec, symbolic_input(self.info).array)})

    def moved(self, backend: Backend, compute: Compute) -> "Trained":
        self.model.to(backend.device)
        for parameter in self.model.parameters():
            parameter.half_copy = arrays.cast(parameter.array, compute.half) if compute.half else None
        return replace(self, compute=compute)


@dataclass(frozen=True)
class Source:
    """What a SOURCE says of its model, before any weight is read."""

    place: str
    info: DataInfo
    preprocessor: Preprocessor
    settings: ModelSettings
    config: JsonObject
    end_of_text: tuple[int, ...]
    weights: Callable[[nn.Module], Mapping[str, np.ndarray]]
    thresholds: tuple[float, ...] = ()
    has_head: bool = True
    pooling: Pooling | None = None

    def load(
        self,
        backend: Backend,
        compute: Compute,
        frozen: bool = False,
        merged: bool = False,
        made: nn.Module | None = None,
    ) -> Trained:
        """A `frozen` model holds its weights only in the precision that it computes in, and cannot be trained.

        `made` is a module to put the weights into, in place of one built from the settings.
        """
        if compute.precision == "fp8":
            logger.info("precision: only training uses FP8, so %s runs in bf16.", self.place)
            compute = replace(compute, precision="bf16")
        placement = Placement(backend, compute.half if frozen else None, trains=False)
        try:
            model = build_model(self.settings, self.info, weights=self.weights, placement=placement, made=made).eval()
        except MisfitError as error:
            raise UserError(f"{self.place} does not fit the model that its config describes: {error}") from None
        if merged:
            merge_adapters(model)
        trained = Trained(model, self.info, self.preprocessor, self.settings, self.config, self.end_of_text)
        return replace(trained, thresholds=self.thresholds, has_head=self.has_head, pooling=self.pooling).moved(
            backend, compute
        )


def load(
    source: str | os.PathLike[str],
    device: str = "auto",
    precision: Precision | Literal["auto"] = "auto",
    trust_code: bool = False,
    *,
    base: str | None = None,
    frozen: bool = False,
    model: nn.Module | None = None,
    task: Task | None = None,
    for_embeddings: bool = False,
) -> Trained:
    """`source` is a run folder (its best checkpoint), a checkpoint, a Hugging Face folder or `hf:OWNER/NAME`.

    A checkpoint of a `model.file` holds Python code, which runs only with `trust_code`. `base` says where an adapter's
    base model is, if that has moved. A `frozen` model is only for use: it takes the least memory, and any adapters are
    merged into its weights. A run that was given objects needs new ones, as `model` and `task`. With
    `for_embeddings`, a published encoder needs no head.
    """
    backend = get_backend(("cuda" if cuda.is_available() else "cpu") if device == "auto" else device)
    compute = Compute(choose_precision(precision, backend))
    opened = open_source(source, trust_code, base, for_embeddings)
    return replace(opened.load(backend, compute, frozen, frozen, model), own_task=task)


def open_source(
    source: str | os.PathLike[str], trust_code: bool = False, base: str | None = None, for_embeddings: bool = False
) -> Source:
    source = os.fspath(source)
    if not source.startswith("hf:") and is_checkpoint(Path(source)):
        opened = _checkpoint(source, trust_code, base)
    elif peft.is_adapter(source):
        opened = _adapter(source, base)
    elif source.startswith("hf:") or Path(source, "config.json").exists():
        opened = _published(source, for_embeddings)
    else:
        opened = _checkpoint(source, trust_code, base)
    if base and not opened.settings.has_base:
        raise UserError(f"{source} is a whole model, not an adapter, so it takes no base")
    return opened


def _checkpoint(source: str, trust_code: bool, base: str | None) -> Source:
    if not Path(source).exists() and source.count("/") == 1 and not Path(source).parent.exists():
        raise UserError(f"{source} does not exist. For a published model, write hf:{source}")
    checkpoint = read_checkpoint(find_checkpoint(source))
    config = copy.deepcopy(checkpoint.config)
    for name in ("model", "task"):
        if file := (config.get(name) or {}).get("file"):
            config[name]["file"] = file = str(own_code.copy_in(checkpoint.folder, name, Path(file)))
            if not trust_code:
                raise UserError(f"this {name} is Python code, in {file}. Read it, then pass --trust-code to run it")
    block = config["model"] = config["model"] | {"freeze": [], "freeze_statistics": False}
    if base and block.get("pretrained"):
        block["pretrained"] = base
    settings = with_its_base(validate(ModelSettings, block, ("model",)), checkpoint.folder)
    preprocessor = load_preprocessor(checkpoint.folder)
    ends = preprocessor.tokenizer.stop_ids if preprocessor.tokenizer else ()
    thresholds = tuple(checkpoint.history.thresholds)
    return Source(
        str(checkpoint.folder),
        checkpoint.info,
        preprocessor,
        settings,
        config,
        ends,
        lambda _: checkpoint.weights(),
        thresholds,
    )


def _published(source: str, for_embeddings: bool) -> Source:
    published = open_published(source)
    settings = resolve_model(ModelSettings(pretrained=source), published.info)
    info, headless = published.info, for_embeddings and published.is_bare_backbone
    pooling = read_pooling(source) if headless and not published.image else None
    if pooling and pooling.context:
        info = replace(info, input_shape=(min(pooling.context, info.input_shape[0]),))
    info, preprocessor = _published_inputs(source, settings, info, published.class_names)
    config, ends = {"model": {"pretrained": source}}, published.end_of_text

    def weights(model: nn.Module) -> Mapping[str, np.ndarray]:
        found = published_weights(model, published, new_head=headless)
        head = [(name, each) for name, each in model.named_parameters() if headless and name not in found]
        return found | {name: np.zeros(each.shape, np.float32) for name, each in head}

    return Source(source, info, preprocessor, settings, config, ends, weights, has_head=not headless, pooling=pooling)


def _adapter(source: str, base: str | None) -> Source:
    adapter = peft.open_adapter(source, base)
    has_tokenizer = (hub.resolve(source, tokenizers.FILES) / tokenizers.FILE).exists()
    settings, published = adapter.settings, adapter.base
    info, preprocessor = _published_inputs(
        source if has_tokenizer else published.source, settings, adapter.info, adapter.class_names
    )
    ends = (*published.end_of_text, *(preprocessor.tokenizer.stop_ids if preprocessor.tokenizer else ()))
    config = {"model": {"pretrained": published.source}}
    return Source(source, info, preprocessor, settings, config, (*dict.fromkeys(ends),), lambda _: adapter.weights)


def _published_inputs(
    source: str, settings: ModelSettings, info: DataInfo, class_names: list[str] | None
) -> tuple[DataInfo, Preprocessor]:
    """A classifier of texts learns from its tokenizer how they are padded and paired."""
    needs = model_needs(settings)
    folder = hub.resolve(source, tokenizers.FILES if needs.tokenizer else ["config.json"])
    if needs.image or info.target.per == "token":
        return info, published_preprocessor(folder, needs, class_names)
    from fastnn.data.tables.published import PublishedTexts  # it imports Arrow

    preprocessor = PublishedTexts.of(tokenizers.named(str(folder)), info, class_names)
    texts = preprocessor.info()
    return replace(info, pad_id=texts.pad_id, separator_id=texts.separator_id), preprocessor
