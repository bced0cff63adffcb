"""The command line: finds the command, and turns however it ends into a message and an exit status."""

import contextlib
import importlib
import logging
import os
import pkgutil
import sys
import traceback
from collections.abc import Iterator, Sequence
from typing import NoReturn, TextIO, cast

import click

import fastnn
from fastnn import commands
from fastnn.errors import INTERRUPTED, diagnose
from fastnn.terminal import EscapingStream, escaped

BROKEN_PIPE = 141

# The order of `--help`, which is the order of use. Any other command follows these.
_FIRST = ("train", "check", "eval", "predict", "generate", "chat", "export", "sweep", "compare", "report", "models")
_ALONE = ("sweep", "bench", "prepare")  # copies of these would spoil one another's files or timings
_VERBATIM = ("generate", "chat")  # a file or a pipe gets their text as the model wrote it

log = logging.getLogger("fastnn")


class _Notices(logging.Handler):
    """To standard error, and above a progress bar if one is showing."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        bars = sys.modules.get("tqdm")
        write = bars.tqdm.write if bars else print
        with contextlib.suppress(OSError):  # a closed terminal must not end a run
            write(prefix + escaped(self.format(record)), file=sys.stderr)


@contextlib.contextmanager
def _notices_shown(debug: bool) -> Iterator[None]:
    handler, level = _Notices(), log.level
    log.addHandler(handler)
    log.setLevel(logging.DEBUG if debug else logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


def _note_debug(context: click.Context, option: click.Parameter, wanted: bool) -> None:
    if wanted:
        context.meta["debug"] = True
        if context.parent:  # before a command's name, `_notices_shown` has yet to save the level
            log.setLevel(logging.DEBUG)


def _debug_option() -> click.Option:
    return click.Option(
        ["--debug"], is_flag=True, expose_value=False, callback=_note_debug, help="Show tracebacks and more notices."
    )


class _Commands(click.Group):
    """Imports a command only when it is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        names = {module.name for module in pkgutil.iter_modules(commands.__path__) if not module.name.startswith("_")}
        return [name for name in _FIRST if name in names] + sorted(names - set(_FIRST))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command = getattr(importlib.import_module(f"fastnn.commands.{cmd_name}"), "command", None)
        if command is not None and not any(parameter.name == "debug" for parameter in command.params):
            command.params.append(_debug_option())
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if not args[0].startswith("-") and not ctx.resilient_parsing and self.get_command(ctx, args[0]) is None:
            from fastnn.config import likely

            guess = likely(args[0], self.list_commands(ctx), cutoff=0.6)
            ctx.fail(f"No such command {args[0]!r}." + (f" Did you mean {guess!r}?" if guess else ""))
        if args[0] in _ALONE and not ctx.resilient_parsing:
            from fastnn.trainer.parallel.launch import refuse_launcher

            refuse_launcher(args[0])
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> None:
        with _notices_shown(ctx.meta.get("debug", False)):
            try:
                super().invoke(ctx)
                sys.stdout.flush()
            except click.NoSuchOption as error:
                if error.ctx and any(parameter.name == "overrides" for parameter in error.ctx.command.params):
                    hint = "A setting is given as KEY=VALUE, as in optimizer.lr=3e-4."
                    raise click.UsageError(f"{escaped(error.format_message())} {hint}", error.ctx) from None
                raise
            except click.UsageError as error:
                raise click.UsageError(escaped(error.format_message()), error.ctx) from None
            except (click.ClickException, click.exceptions.Exit, click.Abort):
                raise
            except BrokenPipeError:
                # As after `| head`. Python flushes once more on the way out, which must not fail again.
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
                ctx.exit(BROKEN_PIPE)
            except (Exception, KeyboardInterrupt) as error:
                status, message = diagnose(error)
                if ctx.meta.get("debug"):
                    click.echo(escaped("".join(traceback.format_exception(error))), err=True, nl=False)
                click.echo(message if status == INTERRUPTED else f"error: {escaped(message)}", err=True)
                ctx.exit(status)


@click.group(
    cls=_Commands,
    params=[_debug_option()],
    # Without `color`, click would drop escapes from piped results, and not show them.
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110, "color": True},
    epilog="Start with: fastnn train --config digits-cnn",
)
@click.version_option(fastnn.__version__, message="fastnn %(version)s")
@click.pass_context
def cli(context: click.Context) -> None:
    """Train CNNs and transformers from a short YAML file."""
    importlib.import_module("fastnn.namespace")  # every op and layer registers itself
    # Standard error is escaped message by message, since progress bars need their control characters.
    if context.invoked_subcommand not in _VERBATIM or sys.stdout.isatty():
        context.with_resource(contextlib.redirect_stdout(cast(TextIO, EscapingStream(sys.stdout))))


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        # A class name that the terminal's encoding lacks must not end a run.
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    cli.main(arguments, prog_name="fastnn")
