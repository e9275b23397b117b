"""`histovote serve`."""

import re
from collections.abc import Callable
from typing import Any

import click

from histovote.cli.options import COUNT, EXISTING_FOLDER, FOLDER, device_option, model_option, registry_option
from histovote.errors import as_flag
from histovote.service.settings import Settings, parse_site

_SECONDS = click.FloatRange(min=0, max=86_400, min_open=True)


def _setting(name: str, kind: Any, help: str, **more: Any) -> Callable[[Any], Any]:
    """An option that has its default from `Settings`, and a variable of its own name."""
    return click.option(
        as_flag(name),
        type=kind,
        default=getattr(Settings, name),
        envvar=f"HISTOVOTE_{name.upper()}",
        show_envvar=True,
        help=help,
        **more,
    )


def _matching(pattern: str, rule: str) -> Callable[[click.Context, click.Parameter, str | None], str | None]:
    def check(context: click.Context, parameter: click.Parameter, value: str | None) -> str | None:
        # A secret that was mounted from a file often ends in a newline.
        if value is not None and not re.fullmatch(pattern, value := value.strip()):
            raise click.BadParameter(rule)
        return value

    return check


def _host_names(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> tuple[str, ...]:
    names = tuple(parse_site(text).name for value in values for text in value.replace(",", " ").split())
    if not all(names):
        raise click.BadParameter("give a name with no path, such as histovote.example.org")
    return names


@click.command(context_settings={"allow_extra_args": True})
@_setting(
    "host",
    str,
    "The address to listen on. 0.0.0.0 opens the service to the network.",
    callback=_matching(r"\S+", "give an address, such as 127.0.0.1"),
)
@_setting("port", click.IntRange(0, 65535), "The port to listen on. 0 takes a free one.")
@model_option
@registry_option
@device_option
@_setting(
    "workers",
    click.IntRange(1, 256),
    "Processes that handle requests. They share one copy of each model.  [default: enough for the model's speed]",
    metavar="N",
)
@_setting(
    "api_key",
    str,
    "Require this key, except for health checks and pages. Prefer the variable: others can see a command line.",
    callback=_matching(r"[!-~]+", "use one or more ASCII letters, digits and signs, with no spaces"),
)
@_setting(
    "allow_host",
    str,
    "With no API key, also answer to this name, such as a proxy's. Repeat it for more. * matches any text.",
    multiple=True,
    metavar="NAME",
    callback=_host_names,
)
@_setting(
    "root_path",
    str,
    "The prefix that a proxy strips from each path, such as /histovote.",
    callback=_matching(r"(/[A-Za-z0-9._~-]+)*/?", "give a path, such as /histovote"),
)
@_setting("workspace", FOLDER, "For slides, labels and the models trained from them. Without one, nothing is written.")
@_setting("slides", EXISTING_FOLDER, "A folder whose slides can be scanned without an upload. It is only read.")
@_setting("scheduler", str, "Scan slides on this Dask scheduler, such as tcp://HOST:8786.", metavar="ADDRESS")
@_setting("max_slide_mb", COUNT, "The largest slide that can be uploaded.")
@_setting("workspace_mb", COUNT, "The most that the workspace may hold.")
@_setting("max_body_mb", COUNT, "The largest request body.")
@_setting("max_files", COUNT, "The most images in one request.")
@_setting("upload_timeout", _SECONDS, "Seconds that one upload may take.", metavar="SECONDS")
@_setting("queue_tiles", COUNT, "Tiles in the queue before requests get a 503.")
@_setting("queue_mb", COUNT, "Uploads held in memory before requests get a 503.")
@_setting("model_memory_mb", COUNT, "Memory for loaded models. The least recently used makes room.")
@_setting("poll_interval", _SECONDS, "Seconds between looks at the registry.", metavar="SECONDS")
@_setting("shutdown_delay", click.IntRange(min=0), "Seconds to keep serving after SIGTERM, while not ready.")
@_setting(
    "log_level", click.Choice(["debug", "info", "warning", "error"], case_sensitive=False), "debug adds health checks."
)
def serve(**options: Any) -> None:
    """Classify tiles and slides over HTTP, and on a web page.

    Every model in the registry is served. --model picks the one that answers when none is named.
    """
    if extra := click.get_current_context().args:
        raise click.UsageError(f"serve takes only options. To choose a model: --model {extra[0]}")
    if (options["slides"] or options["scheduler"]) and not options["workspace"]:
        raise click.UsageError("--slides and --scheduler are for slide jobs, which need --workspace DIR too.")

    from histovote.service.app import run

    run(Settings(**options))
