import json

import click


@click.command()
def command() -> None:
    """Print the config's JSON Schema, for editors."""
    from fastnn.config.schema import json_schema
    from fastnn.trainer.settings import RunConfig

    click.echo(json.dumps({**json_schema(RunConfig), "title": "fastnn config"}, indent=2))
