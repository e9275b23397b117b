"""Rounds of training, and the versions that they leave."""

from histovote.errors import InputError
from histovote.registry import Version
from histovote.service.errors import Cause, HttpError
from histovote.service.jobs.records import PENDING, Label, Result, Round, Step
from histovote.service.jobs.slides import CANCELLED, Slides
from histovote.service.jobs.workspace import new_id
from histovote.service.registry import identity_of
from histovote.slides.stored_scan import StoredScan

INTERRUPTED = Cause(
    code="interrupted", message="The service stopped during training. The labels are kept: train again."
)


class Rounds:
    def __init__(self, slides: Slides) -> None:
        self.slides, self.db, self.registry = slides, slides.db, slides.workspace.registry

    def latest(self) -> Round | None:
        """It is stored as done once its version is published, and is given as running while slides are redrawn."""
        with self.db.reading():
            for round in self.db.select(Round, order="DESC", limit=1):
                if left := self.db.count(Result, f"{PENDING} AND round = ?", round.id):
                    step = Step(step="Redrawing the maps", fraction=1 - left / (left + len(round.changed)))
                    return round.model_copy(update={"state": "running", "progress": step})
                return round
        return None

    def start(self, base: Version, slide: str | None) -> Round:
        """It ends the redrawing of the round before."""
        with self.db.changing():
            if self.db.count(Round, PENDING):
                raise HttpError(409, "busy", "A model is being trained. Wait for it to finish, or cancel it.")
            if not self.db.count(Label):
                raise InputError("no_labels", "Nothing has a label yet. Give some tiles a class first.")
            self.cancel()
            return self.db.save(Round(id=new_id(), base=str(base), slide=slide))

    def update(self, id: str, **changes: object) -> None:
        """Change a round that is being trained, or raise if it has been stopped."""
        with self.db.changing():
            if not (rounds := self.db.select(Round, "id = ? AND state = 'running'", id)):
                raise InputError("stopped", "Training was stopped.")
            self.db.save(rounds[0], **changes)

    def cancel(self) -> None:
        with self.db.changing():
            for round in self.db.select(Round, PENDING):
                self.db.save(round, state="failed", error=CANCELLED)
            for result in self.db.select(Result, f"{PENDING} AND round NOT NULL"):
                self.slides.withdraw(result)

    def remove_version(self, version: Version) -> None:
        """With it go its results, but for those of slides that have no other."""
        identity = identity_of(version)
        with self.db.changing():
            results = [each for each in self.db.select(Result) if each.plan.model == identity]
            for result in results:
                self.slides.withdraw(result)
            self.db.delete(*(each for each in self.db.select(Round) if each.model == identity))
            self.registry.remove_trained(version)
            self.db.touch()
        for result in results:
            self.slides.remove_unused(result.slide)
            if all(each.plan.model != identity for each in self.slides.results(result.slide)):
                with StoredScan(self.slides.scan_path(result)) as stored:
                    if stored.layout:
                        stored.forget(identity.digest)
