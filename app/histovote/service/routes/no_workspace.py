"""What the routes in `jobs` answer when the service has no workspace."""

from fastapi import APIRouter

from histovote.service.errors import HttpError

router = APIRouter(prefix="/api/v1", include_in_schema=False)


async def no_workspace() -> None:
    raise HttpError(
        409,
        "no_workspace",
        "The service keeps no slides or labels unless it has a folder for them. Start it with --workspace DIR.",
    )


for name in (
    *("revision", "slides", "slide-folder", "study", "cohort", "cohort{table}csv"),
    *("labels", "labels.csv", "labels.zip", "training", "versions", "promotion"),
):
    for path in (f"/{name}", f"/{name}/{{rest:path}}"):
        router.add_api_route(path, no_workspace, methods=["GET", "POST", "PUT", "PATCH", "DELETE"])
