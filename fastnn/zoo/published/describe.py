"""What a published model's config files say of it."""

from dataclasses import dataclass, field
from pathlib import Path

from fastnn.data.base import TARGET_FORMS, DataInfo
from fastnn.errors import UserError
from fastnn.zoo.architectures import ARCHITECTURES
from fastnn.zoo.architectures.family import Family, Timm, Transformers
from fastnn.zoo.config_file import KEY, ConfigFile, Values
from fastnn.zoo.published import preprocessing

TASKS = {
    "single_label_classification": "classification",
    "multi_label_classification": "multi_label",
    "regression": "regression",
}
_WITHOUT_HEAD = ("Model", "ForMaskedLM", "ForPreTraining")


@dataclass(frozen=True)
class Published:
    config: ConfigFile
    family: Family
    architecture: str
    values: Values  # for the architecture's keys
    info: DataInfo  # of the data that it was trained on
    class_names: list[str] | None = None
    image: Values = field(default_factory=dict)  # as `ModelNeeds.image`

    @property
    def source(self) -> str:
        return self.config.source

    @property
    def folder(self) -> Path:
        return self.config.path.parent

    @property
    def head(self) -> tuple[str, ...]:
        return self.family.head

    @property
    def is_bare_backbone(self) -> bool:
        """An encoder of images or of texts that was published with no classifier."""
        name = self.config.get("architectures", [""])[0]
        return self.info.target.per == "sample" and (
            self.config.get("num_classes") == 0 or name.endswith(_WITHOUT_HEAD)
        )

    @property
    def end_of_text(self) -> tuple[int, ...]:
        ids = self.config.beside("generation_config.json").get("eos_token_id", self.config.get("eos_token_id", []))
        return tuple(ids) if isinstance(ids, list) else (ids,)


def open_published(source: str) -> Published:
    """Reads the model's settings, and none of its weights."""
    from fastnn.data import hub

    folder = hub.resolve(source, ["config.json", "generation_config.json", preprocessing.FILE], KEY)
    if (folder / "adapter_config.json").exists() and not (folder / "config.json").exists():
        raise UserError(
            f"{source} is a PEFT adapter: to train it further, merge it with `fastnn export --format hf`", KEY
        )
    config = ConfigFile.read(source, folder / "config.json")
    config.require("quantization_config", None)
    config.require("auto_map", None)  # it brings code of its own
    config.require("pruned_heads", {})
    is_timm = config.get("architecture") is not None and config.get("model_type") in (None, "timm_wrapper")
    try:
        return _from_timm(config) if is_timm else _from_transformers(config)
    except UserError:
        raise
    except (TypeError, ValueError, LookupError, AttributeError, ZeroDivisionError) as error:
        raise UserError(f"{source}: a setting in its JSON files has the wrong form ({error})", KEY) from error


def _families() -> list[tuple[str, Family]]:
    return [(name, family) for name, architecture in ARCHITECTURES.items() for family in architecture.families]


def _from_transformers(config: ConfigFile) -> Published:
    by_type = {family.model_type: (name, family) for name, family in _families() if isinstance(family, Transformers)}
    name, family = config.choose("model_type", by_type)
    values = family.values(config)
    classifier = class_name(family, "classification")
    causal = [class_name(family, "language_model")] if family.language_model else []
    config.require("architectures", *([each] for each in [*causal, classifier, *_bare_classes(family)]))
    if causal and config.get("architectures") != [classifier]:
        info = DataInfo("language_model", "tokens", (values["context"],), values["vocabulary"], values["vocabulary"])
        return Published(config, family, name, values, info)

    labels = _labels(config.get("id2label")) or [f"LABEL_{each}" for each in range(config.get("num_labels", 2))]
    task = config.choose("problem_type", TASKS, "regression" if len(labels) == 1 else "single_label_classification")
    names = None if TARGET_FORMS[task].holds == "amounts" else labels
    if family.processor is None:
        pad = config.get("pad_token_id")
        info = DataInfo(task, "tokens", (values["context"],), len(labels), values["vocabulary"], pad)
        return Published(config, family, name, values, info, names)
    image = preprocessing.of_transformers(config, family.processor)
    return Published(config, family, name, values, _images(task, image, len(labels)), names, image)


def class_name(family: Transformers, task: str) -> str:
    classifier = "ForImageClassification" if family.processor else "ForSequenceClassification"
    return f"{family.stem}{family.language_model if TARGET_FORMS[task].per == 'token' else classifier}"


def _bare_classes(family: Transformers) -> list[str]:
    return [family.stem + ending for ending in (_WITHOUT_HEAD[:1] if family.processor else _WITHOUT_HEAD)]


def _from_timm(config: ConfigFile) -> Published:
    model = str(config.get("architecture"))
    known = [(name, family) for name, family in _families() if isinstance(family, Timm)]
    if not (found := [(name, family) for name, family in known if family.model(model) is not None]):
        config.refuse("architecture", f"the plain forms of {', '.join(name for name, _ in known)}")
    name, family = found[0]
    classes = config.get("num_classes", config.get("pretrained_cfg.num_classes", 1000))
    labels = _labels(config.get("label_names", config.get("pretrained_cfg.label_names")))
    labels = labels or [str(each) for each in range(classes or 2)]  # a model with no head has 0 classes
    image = preprocessing.of_timm(config)
    info = _images("classification", image, len(labels))
    return Published(config, family, name, family.values(config), info, labels, image)


def _labels(given: list[str] | dict[str, str] | None) -> list[str]:
    """A number that a table of labels skips stands for itself."""
    if isinstance(given, dict) and given:
        return [str(given.get(str(index), index)) for index in range(max(map(int, given)) + 1)]
    return [str(each) for each in given or ()]


def _images(task: str, image: Values, outputs: int) -> DataInfo:
    size = image["size"]
    return DataInfo(task, "image", (len(image["mean"]), *([size] * 2 if isinstance(size, int) else size)), outputs)
