import json

import click


@click.command()
@click.argument("folders", nargs=-1, required=True, metavar="DIR...")
@click.option("--json", "as_json", is_flag=True, help="One JSON object for each row.")
def command(folders: tuple[str, ...], as_json: bool) -> None:
    """Show runs in one table, with only the settings that differ.

    Each DIR is a run, or a folder of runs. Finished runs that differ only in their seeds and folds share a row,
    which gives their mean and standard deviation.
    """
    from fastnn.experiments.compare import as_text, compare
    from fastnn.experiments.runs import find_runs

    groups = compare(find_runs(folders))
    click.echo("\n".join(json.dumps(group.record()) for group in groups) if as_json else as_text(groups))
