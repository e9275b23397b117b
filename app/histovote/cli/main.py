"""The command group, and the one place where errors become messages and exit codes."""

import errno
import os
import sys
import warnings
from typing import Any

import click

from histovote.cli.commands import data, encoders, models, predict, serve, slides, train
from histovote.errors import HistovoteError, UsageError, command_line
from histovote.runtime.threads import limit_library_threads


class _WrongUsage(click.ClickException):
    exit_code = 2


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        ctx.with_resource(command_line())
        try:
            limit_library_threads()
            # Pillow warns of large JPEGs. Images and slides have limits of their own, with clearer messages.
            warnings.filterwarnings("ignore", "Image size .* exceeds limit", module="PIL")
            return super().invoke(ctx)
        except HistovoteError as error:
            raise (_WrongUsage if isinstance(error, UsageError) else click.ClickException)(error.message) from error
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS):
                raise
            _drop_unwritten_output()
            place = f" to {click.format_filename(error.filename)}" if error.filename else " the output"
            raise click.ClickException(f"Can't write{place}: {error.strerror}.") from error


def _drop_unwritten_output() -> None:
    """Or Python would try again as it exits, and print the error once more."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="histovote")
def main() -> None:
    """Classify H&E histopathology tiles with ensembles of CNNs. For research, not diagnosis."""


for command in (
    *(serve.serve, predict.predict, predict.explain),
    *(slides.slide, slides.tiles, slides.embed),
    *(train.train, train.recipes, train.evaluate, train.compare, train.calibrate),
    *(models.models, encoders.encoders, data.data),
):
    main.add_command(command)
