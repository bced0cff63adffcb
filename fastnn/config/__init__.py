"""YAML to typed settings. Each component declares its own settings, on the base class here."""
