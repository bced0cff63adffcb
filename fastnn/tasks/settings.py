"""The `task:` and `distill:` blocks of a config."""

from pydantic import ConfigDict, Field

from fastnn.config import ConfigPath, NameOrPath, Settings


class TaskSettings(Settings):
    """A subclass of `fastnn.Task`, whose loss takes the place of the data's own. Other keys are its arguments."""

    model_config = ConfigDict(extra="allow")

    file: ConfigPath | None = None
    """The Python file that holds the class. None for an object that was given to `fastnn.train`."""
    class_name: str = Field(alias="class")
    """The class."""


class DistillSettings(Settings):
    """Train towards another model's outputs, as well as towards the targets."""

    teacher: NameOrPath
    """A run, a checkpoint, a Hugging Face folder or `hf:OWNER/NAME`."""
    temperature: float = Field(default=2.0, gt=0)
    """Both models' logits are divided by it."""
    weight: float = Field(default=0.5, ge=0, le=1)
    """The teacher's share of the loss. The targets have the rest."""


class SampleSettings(Settings):
    prompt: str | None = Field(default=None, min_length=1)
    """What the sample goes on from. By default, the end-of-text token, or else token 0."""
    max_tokens: int = Field(default=100, ge=0, le=100_000)
    """The length of the sample, up to the model's context. 0 turns samples off."""
    temperature: float = Field(default=0.8, ge=0)
    """0 takes the likeliest token each time."""
