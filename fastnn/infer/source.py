"""A model and its preprocessing, from a run, a checkpoint or a published model."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from fastnn import cuda, nn
from fastnn.config import own_code, validate
from fastnn.core import arrays
from fastnn.core.backend import Backend, get_backend
from fastnn.data import hub, load_preprocessor, published_preprocessor
from fastnn.data.base import DataInfo, Preprocessor
from fastnn.data.text import tokenizers
from fastnn.errors import UserError
from fastnn.step.options import Compute, Precision, choose_precision
from fastnn.trainer.checkpoint import find_checkpoint, is_checkpoint, read_checkpoint
from fastnn.zoo import ModelSettings, build_model, model_needs, resolve_model
from fastnn.zoo.published import load_weights, open_published


@dataclass(frozen=True)
class Trained:
    """A model in evaluation mode, with all that is needed to use it."""

    model: nn.Module
    info: DataInfo
    preprocessor: Preprocessor
    settings: ModelSettings
    config: dict[str, Any]  # of its run; a published model has only the `model` block
    end_of_text: tuple[int, ...] = ()
    compute: Compute = Compute()  # noqa: RUF009 - it is frozen

    @property
    def backend(self) -> Backend:
        return next(self.model.parameters()).backend

    def moved(self, backend: Backend, compute: Compute) -> "Trained":
        self.model.to(backend.device)
        for parameter in self.model.parameters():
            parameter.half_copy = arrays.cast(parameter.array, compute.half) if compute.half else None
        return replace(self, compute=compute)


def load(
    source: str | os.PathLike[str],
    device: str = "auto",
    precision: Precision | Literal["auto"] = "auto",
    trust_code: bool = False,
) -> Trained:
    """`source` is a run folder (its best checkpoint), a checkpoint, a Hugging Face folder or `hf:OWNER/NAME`.

    A checkpoint of a `model.file` holds Python code, which runs only with `trust_code`.
    """
    backend = get_backend(("cuda" if cuda.is_available() else "cpu") if device == "auto" else device)
    compute = Compute(choose_precision(precision, backend))
    source = os.fspath(source)
    published = source.startswith("hf:") or (Path(source, "config.json").exists() and not is_checkpoint(Path(source)))
    trained = _published(source) if published else _checkpoint(source, trust_code)
    trained.model.eval()
    return trained.moved(backend, compute)


def _checkpoint(source: str, trust_code: bool) -> Trained:
    if not Path(source).exists() and source.count("/") == 1 and not Path(source).parent.exists():
        raise UserError(f"{source} does not exist. For a published model, write hf:{source}")
    checkpoint = read_checkpoint(find_checkpoint(source))
    block: dict[str, Any] = dict(checkpoint.config["model"], freeze=[])
    if block.get("file") is not None:
        block["file"] = str(own_code.copy_in(checkpoint.folder, "model", Path(block["file"])))
        if not trust_code:
            raise UserError(f"this model is Python code, in {block['file']}. Read it, then pass --trust-code to run it")
    settings = validate(ModelSettings, block, ("model",))
    model = build_model(settings, checkpoint.info, load_pretrained=False)
    try:
        model.load_state_dict(checkpoint.weights())
    except ValueError as error:
        raise UserError(f"{checkpoint.folder} does not fit the model that its config describes: {error}") from None
    preprocessor = load_preprocessor(checkpoint.folder)
    ends = preprocessor.tokenizer.stop_ids if preprocessor.tokenizer else ()
    config = checkpoint.config | {"model": block}
    return Trained(model, checkpoint.info, preprocessor, settings, config, ends)


def _published(source: str) -> Trained:
    published = open_published(source)
    settings = resolve_model(ModelSettings(pretrained=source), published.info)
    needs = model_needs(settings)
    folder = hub.resolve(source, tokenizers.FILES if needs.tokenizer else ["config.json"])
    preprocessor = published_preprocessor(folder, needs, published.class_names)
    model = build_model(settings, published.info, load_pretrained=False)
    load_weights(model, published, new_head=False)
    config = {"model": {"pretrained": source}}
    return Trained(model, published.info, preprocessor, settings, config, published.end_of_text)
