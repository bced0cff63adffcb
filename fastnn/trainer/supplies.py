"""What a run draws on besides its config: objects from Python, an earlier run, and a teacher."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from fastnn.config.loader import Overrides
from fastnn.data import open_dataset
from fastnn.data.base import Dataset, ModelNeeds, Preprocessor, Split
from fastnn.data.python.settings import PythonSettings
from fastnn.errors import UserError
from fastnn.nn import Module
from fastnn.tasks import Task
from fastnn.trainer.earlier import EarlierRun
from fastnn.trainer.settings import RunConfig
from fastnn.trainer.source import Source, open_source
from fastnn.zoo import model_needs


@dataclass
class Supplies:
    """`trust_code` allows the Python files that an earlier run or a teacher holds."""

    model: Module | None = None
    data: Mapping[Split, object] = field(default_factory=dict)
    task: Task | None = None
    trust_code: bool = False
    _earlier: EarlierRun | None = field(default=None, init=False)
    _teacher: Source | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        for name, given, kind in ("model", self.model, Module), ("task", self.task, Task):
            if given is not None and not isinstance(given, kind):
                found = f"{type(given).__module__}.{type(given).__name__}"
                raise UserError(f"{name}= takes an instance of fastnn's {kind.__name__}, and this is a {found}")

    def with_objects(self, overrides: Overrides) -> Overrides:
        """A config names each object's class, in place of whatever it had there."""
        named: dict[str, str | None] = {}
        if self.model is not None:
            named["model.object"] = type(self.model).__name__
        if self.data:
            named |= {
                "data.type": "python",
                "data.file": None,
                "data.class": type(next(iter(self.data.values()))).__name__,
            }
        if self.task is not None:
            named |= {"task.file": None, "task.class": type(self.task).__name__}
        if isinstance(overrides, Mapping):
            return {**overrides, **named}
        return [*(overrides or ()), *(f"{key}={value or 'null'}" for key, value in named.items())]

    def earlier(self, config: RunConfig) -> EarlierRun | None:
        if self._earlier is None and config.model.pretrained_run is not None:
            self._earlier = EarlierRun(config.model.pretrained_run, self.trust_code)
        return self._earlier

    def teacher(self, config: RunConfig) -> Source | None:
        if self._teacher is None and config.distill is not None:
            try:
                self._teacher = open_source(config.distill.teacher, self.trust_code)
            except UserError as error:
                raise UserError(str(error), ("distill", "teacher")) from error
        return self._teacher

    def completed(self, config: RunConfig) -> RunConfig:
        """With the model of the run that it starts from."""
        earlier = self.earlier(config)
        return config.model_copy(update={"model": earlier.completed(config.model)}) if earlier else config

    def open_data(self, config: RunConfig, fitted: Preprocessor | None = None) -> Dataset:
        """Inputs are prepared as `fitted` did, or else as for the earlier run, or else as for the teacher."""
        config = config if fitted else self.completed(config)
        # `fitted` holds all that a published model would ask for, so a resume needs neither its files nor the network.
        model = config.model.model_copy(update={"pretrained": None}) if fitted else config.model
        needs = replace(model_needs(model), any_targets=config.task is not None)
        if fitted is None and (earlier := self.earlier(config)):
            needs = replace(needs, earlier=earlier.preprocessor)
        elif fitted is None and not needs.tokenizer and (teacher := self.teacher(config)):
            # Images can be converted for the teacher as they go. Token ids and a table's columns cannot.
            needs = needs if teacher.info.input_kind == "image" else replace(needs, earlier=teacher.preprocessor)
        return self.open_for(config, needs, fitted)

    def open_for(self, config: RunConfig, needs: ModelNeeds, fitted: Preprocessor | None) -> Dataset:
        if not self.data:
            return open_dataset(config.data, needs, config.seed, fitted)
        from fastnn.data.python.dataset import open_objects

        if not isinstance(config.data, PythonSettings):
            raise UserError(f"the run was trained on {config.data.type} data, not on Python objects", ("data", "type"))
        return open_objects(self.data, config.data, needs, config.seed, fitted)
