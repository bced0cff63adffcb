"""The pages in templates/, in which every value is escaped."""

import base64

from jinja2 import Environment, PackageLoader, StrictUndefined

_TEMPLATES = Environment(
    loader=PackageLoader("fastnn.experiments"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["base64"] = lambda data: base64.b64encode(data).decode()


def render(template: str, **values: object) -> str:
    return _TEMPLATES.get_template(template).render(values)
