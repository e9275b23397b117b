"""The models that a service offers: the registry's, and those that were trained in its workspace."""

from contextlib import suppress
from itertools import count
from pathlib import Path

from histovote.errors import HistovoteError, ModelError, NotFoundError
from histovote.model.results import Identity
from histovote.registry import Registry, Version
from histovote.registry.version import DEFAULT_ALIAS, parse_ref
from histovote.service.jobs.database import FILE, Database, Row
from histovote.service.settings import Settings


class Promotion(Row):
    id: str = "promotion"
    model: str | None
    instead_of: str
    """The service's --model. A service that is started with another one ignores the promotion."""


class ServedRegistry(Registry):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings.registry)
        self.configured_ref = settings.ref
        self.trained = Registry(settings.workspace.resolve() / "registry") if settings.workspace else None
        """Where the service publishes, since its own registry may be read-only."""

    def names(self) -> list[str]:
        return sorted({*super().names(), *self.trained_names()})

    def trained_names(self) -> list[str]:
        return [name for name in self.trained.names() if not self.trained.is_bundled(name)] if self.trained else []

    def _model_folder(self, name: str) -> Path:
        try:
            return super()._model_folder(name)
        except (NotFoundError, ModelError):
            if self.trained and name in self.trained.names():
                return self.trained.root / name
            raise

    def find(self, wanted: Identity) -> Version:
        """Exactly this version."""
        version = self.resolve(ref_of(wanted))
        if version.digest() != wanted.digest:
            raise ModelError("other_model", f"{version} has been replaced by another model of that name and number.")
        return version

    def is_trained_here(self, version: Version) -> bool:
        return self.trained is not None and version.folder.is_relative_to(self.trained.root)

    def base_of(self, version: Version) -> Version:
        """The version that a corrected one was trained from, if it is still there. Any other is its own base."""
        if self.is_trained_here(version):
            for step in version.card().data.get("adaptations", [])[-1:]:
                with suppress(HistovoteError):
                    if (base := self.resolve(step["from"])).digest() == step["digest"]:
                        return base
        return version

    def corrected_name(self, base: Version) -> str:
        """The name for versions that are trained from `base`. No model of the service's own registry has it."""
        if self.is_trained_here(base):
            return base.name
        taken = {name.lower() for name in super().names()} if self.trained and self.trained.root != self.root else ()
        names = (f"{base.name[:50]}-corrected{number if number > 1 else ''}" for number in count(1))
        return next(name for name in names if name.lower() not in taken)

    def name_latest(self, name: str, but: Version | None = None) -> None:
        """Have a corrected model's bare name mean its latest version, unless that would change the default."""
        if self.trained and name != parse_ref(self.configured_ref)[0]:
            latest = [each for each in self.trained.versions(name) if each != but][-1]
            self.trained.set_alias(name, DEFAULT_ALIAS, latest.number, check=False)

    def remove_trained(self, version: Version) -> None:
        assert self.trained
        if self.trained.versions(version.name) == [version]:
            self.trained.remove_model(version.name)
        else:
            self.name_latest(version.name, but=version)
            self.trained.remove(str(version))

    def promoted(self) -> str | None:
        """The ref that answers in place of --model."""
        if not self.trained:
            return None
        promotion = Database(self.trained.root.with_name(FILE)).get(Promotion, "promotion")
        return promotion.model if promotion and promotion.instead_of == self.configured_ref else None


def identity_of(version: Version) -> Identity:
    return Identity(name=version.name, version=version.number, digest=version.digest())


def ref_of(identity: Identity) -> str:
    return f"{identity.name}@{identity.version}"
