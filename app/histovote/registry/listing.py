"""What a registry holds, for people to read."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any, Literal

from histovote.errors import HistovoteError
from histovote.model.card import Card, SlideCard
from histovote.records import Record
from histovote.registry import Registry
from histovote.registry.version import Version


class VersionRow(Record):
    """One version, or a model whose versions can't be listed."""

    name: str
    version: int | None = None
    aliases: tuple[str, ...] = ()
    bundled: bool = False
    created: datetime | None = None
    classes: tuple[str, ...] = ()
    problem: str | None = None
    kind: Literal["tiles", "slide"] = "tiles"


def list_versions(registry: Registry) -> list[VersionRow]:
    """Every version. One that can't be read is listed with its problem, and hides no other."""
    rows = []
    for name in registry.names():
        try:
            aliases, bundled = registry.aliases(name), registry.is_bundled(name)
            rows += [_row(version, aliases, bundled) for version in registry.versions(name)]
        except HistovoteError as error:
            rows.append(VersionRow(name=name, problem=error.message))
    return rows


def _row(version: Version, aliases: dict[str, int], bundled: bool) -> VersionRow:
    row = VersionRow(name=version.name, version=version.number, aliases=_aliases_of(version, aliases), bundled=bundled)
    try:
        card = version.any_card()
    except HistovoteError as error:
        return row.model_copy(update={"problem": error.message})
    kind = "slide" if isinstance(card, SlideCard) else "tiles"
    return row.model_copy(update={"created": card.created, "classes": tuple(card.classes), "kind": kind})


def _aliases_of(version: Version, aliases: dict[str, int]) -> tuple[str, ...]:
    return tuple(sorted(alias for alias, number in aliases.items() if number == version.number))


def describe_version(registry: Registry, version: Version) -> list[tuple[str, str]]:
    """The main facts of a card, each with its heading."""
    card = version.any_card()
    return [
        ("version", str(version)),
        ("aliases", ", ".join(_aliases_of(version, registry.aliases(version.name))) or "none"),
        ("digest", version.digest()),
        ("created", f"{card.created.astimezone():%Y-%m-%d %H:%M %Z}"),
        *(_slide_facts(card) if isinstance(card, SlideCard) else _tile_facts(card)),
        *_scalars(card.metrics, "metrics"),
        *(("warning", warning) for warning in card.warnings),
        *_scalars(card.data, "data"),
        ("folder", str(version.folder)),
        *(("report", str(version.folder / name)) for name in card.files if name.endswith("report.html")),
    ]


def _tile_facts(card: Card) -> list[tuple[str, str]]:
    trust = card.trust
    scale = f"at {card.mpp:g} mpp" if card.mpp else "with no mpp: whole images are resized"
    members = [f"{member.name} ({', '.join(member.graphs)})" for member in card.members]
    encoders = {member.encoder.digest: member.encoder for member in card.members if member.encoder}
    return [
        ("classes", ", ".join(card.classes)),
        ("tile", f"{card.tile_size} px, {scale}"),
        ("stain", card.stain.method if card.stain else "not normalised"),
        ("members", ", ".join(members)),
        *(("encoder", f"{each.name}, licence: {each.licence or 'not stated'}") for each in encoders.values()),
        ("fusion", card.fusion),
        ("trust", f"fitted on {trust.tiles:,} tiles for {trust.coverage:.1%} coverage" if trust else "not calibrated"),
    ]


def _slide_facts(card: SlideCard) -> list[tuple[str, str]]:
    return [
        ("predicts", f"{', '.join(card.classes) or 'survival'}, for a slide or a patient"),
        ("takes", f"{'slides, or ' * bool(card.encoders)}feature files with {card.features}"),
        *(("encoder", f"{each.name}, licence: {each.licence or 'not stated'}") for each in card.encoders),
        ("members", ", ".join(f"{member.name} ({member.weight:.0%})" for member in card.members)),
        ("trust", f"fitted on {card.trust.patients:,} patients"),
    ]


def _scalars(fields: dict[str, Any], heading: str) -> Iterator[tuple[str, str]]:
    """These parts of a card are free-form, so only their top-level numbers and words are shown."""
    for key, value in fields.items():
        if isinstance(value, int | float | str):
            yield f"{heading}.{key}", f"{value:.4g}" if isinstance(value, float) else str(value)
