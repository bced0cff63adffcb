"""YAML to typed settings. Each component declares its own settings, on the base class here."""

from fastnn.config.base import ConfigPath, NameOrPath, Settings
from fastnn.config.loader import Loaded, load, read_mapping, validate
from fastnn.config.problems import ConfigError, Problem, likely
from fastnn.config.write import dump, to_mapping

__all__ = [
    "ConfigError",
    "ConfigPath",
    "Loaded",
    "NameOrPath",
    "Problem",
    "Settings",
    "dump",
    "likely",
    "load",
    "read_mapping",
    "to_mapping",
    "validate",
]
