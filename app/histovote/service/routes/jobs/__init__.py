"""What the routes that need a workspace share. They are imported only with one: slides need large libraries."""

import asyncio
import pathlib
from collections.abc import Callable
from tempfile import TemporaryDirectory
from typing import Annotated, Any, TypeVar, cast

from fastapi import Depends, Path, Query, Request
from pydantic import TypeAdapter

from histovote.data.tables import WORKBOOK_SUFFIXES
from histovote.errors import InputError
from histovote.service.errors import HttpError, cause_of
from histovote.service.jobs.workspace import Workspace
from histovote.service.service import Admitted

Made = TypeVar("Made")


def json_body(kind: Any) -> dict[str, Any]:
    """The `openapi_extra` of a route that calls `read_json`."""
    return {"requestBody": {"content": {"application/json": {"schema": TypeAdapter(kind).json_schema()}}}}


async def _workspace(request: Request) -> Workspace:
    return cast(Workspace, request.app.state.workspace)


Store = Annotated[Workspace, Depends(_workspace)]
SlideId = Annotated[str, Path(description="The `id` of a slide.")]
OfModel = Annotated[str | None, Query(description="The version whose result is wanted, if not the one that is shown.")]
Limit = Annotated[int, Query(ge=1, le=1000)]
Offset = Annotated[int, Query(ge=0, le=2**31)]


def attachment(name: str) -> dict[str, str]:
    return {"Content-Disposition": f'attachment; filename="{name}"'}


async def with_upload(request: Request, workspace: Workspace, use: Callable[[pathlib.Path], Made]) -> Made:
    """Give `use` the one file that was sent, on the disk, as the readers of annotations and tables want it."""

    def run() -> Made:
        workspace.check_room(len(upload.data))
        with workspace.writing(), TemporaryDirectory(dir=workspace.scratch()) as folder:
            # The table reader tells a workbook by its suffix, which a body lacks.
            suffix = {b"PK\3\4": ".xlsx", b"\xd0\xcf\x11\xe0": ".xls"}.get(upload.data[:4], "")
            suffix = next(filter((upload.name or "").lower().endswith, WORKBOOK_SUFFIXES), suffix)
            (file := pathlib.Path(folder, "file" + suffix)).write_bytes(upload.data)
            try:
                return use(file)
            except InputError as error:
                raise HttpError(422, error.code, cause_of(error).message.replace(str(file), "The file")) from None

    with Admitted(request) as admitted:
        upload = await admitted.upload()
        return await asyncio.to_thread(run)
