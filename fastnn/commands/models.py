"""`fastnn models`."""

import itertools
import json
from collections.abc import Iterator

import click

from fastnn import shipped
from fastnn.files import JsonObject
from fastnn.terminal import aligned


@click.command("models")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object for each model and recipe.")
def command(as_json: bool) -> None:
    """List the zoo and the recipes."""
    cards, recipes = _cards(), list(_recipes())
    if as_json:
        click.echo("\n".join(map(json.dumps, cards + recipes)))
        return
    rows = [("model.name", "parameters", "for input → outputs", "")]
    for card in cards:
        sizes = f"{'×'.join(map(str, card['input_shape']))} → {card['outputs']}"
        rows.append((card["model"], f"{card['parameters']:,}", sizes, card["description"]))
    click.echo(aligned(rows, right=[1]) + "\n")
    click.echo(aligned([("recipe, for --config", ""), *((each["recipe"], each["description"]) for each in recipes)]))


def _cards() -> list[JsonObject]:
    from fastnn.core.modes import using
    from fastnn.zoo import ModelSettings, build_model
    from fastnn.zoo.cards import read_card

    rows = []
    for name in shipped.files("models"):
        card = read_card(name)
        info = card.typical_data()
        with using(shapes_only=True):
            count = sum(each.numel() for each in build_model(ModelSettings(name=name), info).parameters())
        sizes = {"parameters": count, "input_shape": info.input_shape, "outputs": info.outputs}
        rows.append({"model": name, "architecture": card.architecture, **sizes, "description": card.description})
    return sorted(rows, key=lambda row: (row["architecture"], row["parameters"]))


def _recipes() -> Iterator[JsonObject]:
    """The first sentence of a recipe's opening comment describes it."""
    for name, path in shipped.files("configs").items():
        comment = itertools.takewhile(lambda line: line.startswith("#"), path.read_text("utf-8").splitlines())
        sentences = " ".join(line.lstrip("# ") for line in comment)
        yield {"recipe": name, "description": sentences.partition(". ")[0].removesuffix(".")}
