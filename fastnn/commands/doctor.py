import click

from fastnn.errors import RunError


@click.command()
def command() -> None:
    """Say what is installed, what is missing, and how to mend it."""
    from fastnn.check.doctor import examine

    problems = 0
    for finding in examine():
        click.echo(f"{finding.state:<8} {finding.subject:<22} {finding.detail}")
        if finding.mend:
            click.echo(f"{'':<31} -> {finding.mend}")
        problems += finding.state == "problem"
    if problems:
        raise RunError(f"{problems} problem(s): mend each as its arrow says, and run this again")
