"""From a table and a folder to cases: each patient's label, site and bag of tiles, and notes of what is left out."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple
from unicodedata import normalize

import numpy as np

from histovote.data.class_names import normalise_name
from histovote.data.tables import Table, TableSource, is_missing, read_table
from histovote.data.tile_table import PARTS
from histovote.embedding.encoders import Encoders, Tiles, read_file
from histovote.embedding.feature_files import is_features
from histovote.errors import HistovoteError, InputError, UsageError
from histovote.files import writing
from histovote.model.card import FeatureKind
from histovote.model.slide_model import Bag, SlideModel
from histovote.names import DEFAULT_ENCODER, DeviceChoice
from histovote.progress import Progress
from histovote.registry import Registry
from histovote.registry.encoder import StoredEncoder
from histovote.slide_models.answers import find_inputs
from histovote.slide_models.members import Classes, Outcome, Survival
from histovote.slides.cohort.tables import HEADINGS, pair_slides
from histovote.slides.cohort.tasks import Run, Scheduler
from histovote.slides.identity import tagged_name
from histovote.slides.readers.find import Scene, StrPath

_HEADINGS = HEADINGS | {"site": ("site", "site(id|code|name)", "hospital|cent(er|re)|institution"), "split": ("split",)}
_EVENTS = {"0": 0, "1": 1, "false": 0, "true": 1, "no": 0, "yes": 1}
_MOST_NUMBERED_CLASSES = 12


class Row(NamedTuple):
    patient: str
    label: str | tuple[float, bool]
    """A class, or a time and whether it is an event's."""
    site: str
    part: str

    def __str__(self) -> str:
        return f"the patient {self.patient} ({self.label})"


@dataclass(frozen=True)
class Case:
    row: Row
    bag: Bag
    marks: list[str]
    """A hash of some of each slide's features, which tells a slide that was seen before and names none."""


@dataclass
class Cases:
    """Reads labelled slides. Its `notes` say what was left out, and its `details` also name it."""

    table: TableSource
    slides: StrPath | Iterable[StrPath]
    target: str | tuple[str, str]
    """The heading of the classes, or those of the time and the event."""
    progress: Progress
    registry: Registry
    """It keeps the slides' scans."""
    device: DeviceChoice
    columns: Mapping[str, str] | None
    spellings: Mapping[str, str] | None
    """The model's class for each of the table's. Case never matters."""
    mpp: float | None
    scheduler: Scheduler
    notes: list[str] = field(default_factory=list)
    details: list[str] = field(default_factory=list)
    kind: FeatureKind | None = None
    """What the features must be like, and then what they were."""

    def say(self, note: str) -> None:
        self.notes.append(note)
        self.details.append(note)

    def read_new(self, names: Sequence[str]) -> tuple[list[Case], list[StoredEncoder]]:
        """For a new model. It gets the encoders too, and so takes slides, if its features are known to be theirs."""
        store = self.registry.encoders
        encoders = Encoders([*map(store.get, dict.fromkeys(names or [DEFAULT_ENCODER]))], None, self.device)
        cases = self._read(encoders)
        assert self.kind
        if names:
            self.kind = self.kind.joined(encoders.kind.model_copy(update={"tile_um": None}), "The encoder")
        known = {each.digest: each for each in map(store.get, store.names())} if self.kind.tile_um else {}
        if known.keys() >= set(digests := (self.kind.digest or "").split("+")):
            return cases, [known[digest] for digest in digests]
        self.say("The features' encoder or scale is not known here, so the model takes only feature files.")
        return cases, []

    def read_for(self, model: SlideModel, part: str = "") -> list[Case]:
        """`part` is the only part to read, if the table has it."""
        card = model.card
        if isinstance(self.target, str) != bool(card.classes):
            raise UsageError("bad_option", f"{model} predicts {', '.join(card.classes) or 'survival'}.")
        self.kind, self.spellings = card.features, {name: name for name in card.classes} | dict(self.spellings or {})
        return self._read(Encoders.of(model.folder, card, self.device), part)

    def _read(self, encoders: Encoders, part: str = "") -> list[Case]:
        entries, store = self._rows(), self.registry.root / ".features" / f"{encoders.tile_size}px"
        found = Run(find_inputs(self.slides), store, scheduler=self.scheduler, progress=self.progress)
        paired = pair_slides(entries, {name: str(scene.path) for scene, name in found.names.items()})
        if paired.problems or not paired.values:
            cause = f"None of the table's slides, such as {next(iter(entries))}, is among the files, such as"
            raise InputError("bad_csv", [*paired.problems, f"{cause} {next(iter(found.names)).path.name}."][0])
        rows = {name: row for name, row in paired.values.items() if row}
        self._left_out("Rows with no file", paired.unmatched)
        self._left_out("Files with no row", paired.unlisted)
        rows = {name: row for name, row in rows.items() if row.part == part} or rows if part else rows
        wanted = {scene: name for scene, name in found.names.items() if name in rows}
        patients = defaultdict(list)
        for name, tiles in sorted(self._tiles(found, wanted, encoders).items()):
            patients[rows[name].patient].append((rows[name], Bag([(tiles.count, tiles.features)])))
        if not patients:
            raise InputError("no_slides", " ".join(["No slide is left to use.", *self.details]))
        tested = {row.patient for row in rows.values() if row.part == "test"}
        split = [name for name, row in rows.items() if row.patient in tested and row.part != "test"]
        self._left_out("Training slides of patients who are also in the test part", split)
        return [_case(own) for _, own in sorted(patients.items())]

    def _rows(self) -> dict[str, Row | None]:
        """By each slide as the table gives it. None for one that lacks its label."""
        roles = ("target",) if isinstance(self.target, str) else ("time", "event")
        wanted = dict(zip(roles, [self.target] if isinstance(self.target, str) else self.target, strict=True))
        headings = _HEADINGS | dict.fromkeys(roles, ())
        table = read_table(self.table, headings, ["slide", *roles], wanted | dict(self.columns or {}))
        if "patient" not in table.columns:
            self.say("The table has no column of patients, so each slide counts as one.")
        entries: dict[str, Row | None] = {}
        labels: dict[str, Row] = {}
        spellings = {("target", normalise_name(text)): name for text, name in (self.spellings or {}).items()}
        for number, cells in table.records():
            if missing := [role for role in ("slide", "patient") if is_missing(cells.get(role, "given"))]:
                raise table.error(number, f"the {missing[0]} is missing. Fill it in, or delete the line.")
            for role in cells.keys() & {"patient", "target", "site"}:
                text = "" if is_missing(cells[role]) else normalize("NFC", cells[role])
                cells[role] = spellings.setdefault((role, normalise_name(text)), text)
            row = None if any(is_missing(cells[role]) for role in roles) else _row(table, number, cells)
            if row and (other := labels.setdefault(row.patient, row)).label != row.label:
                raise table.error(number, f"it has {row}, and an earlier line has {other}. A patient has one label.")
            if entries.setdefault(cells["slide"], row) != row:
                raise table.error(number, f"an earlier line says something else of {cells['slide']}.")
        if not labels:
            raise InputError("bad_csv", f"{table.name} has no line with {' and '.join(wanted.values())}.")
        _refuse_numbers([row.label for row in labels.values() if isinstance(row.label, str)], str(self.target))
        self._left_out("Rows whose label is missing", [slide for slide, row in entries.items() if not row])
        return entries

    def _tiles(self, run: Run, wanted: dict[Scene, str], encoders: Encoders) -> dict[str, Tiles]:
        tiles, failures = {}, []

        def keep(scene: Scene, _: str, outcome: Tiles | InputError) -> None:
            if isinstance(outcome, InputError):
                failures.append(f"{scene.path.name} ({outcome})")
            else:
                tiles[wanted[scene]] = outcome

        for scene in [each for each in wanted if is_features(each.path)]:
            try:
                keep(scene, "", read_file(scene.path))
            except InputError as error:
                keep(scene, "", error)
        run.names = {scene: tagged_name(scene) for scene in wanted if not is_features(scene.path)}
        if run.names and run.out:
            with writing(run.out, HistovoteError):
                run.out.mkdir(parents=True, exist_ok=True)
            self.progress.say(f"The slides' features are kept in {run.out}, so that each is embedded once.")
            run.each(encoders.settings(self.mpp), encoders.read, keep)
        self._left_out("Files that can't be used", failures)
        for name, each in sorted(tiles.items()):
            self.kind = (self.kind or each.kind).joined(each.kind, name)
        return tiles

    def _left_out(self, what: str, names: Sequence[str]) -> None:
        if names:
            self.notes.append(f"{what}, which were left out: {len(names):,}.")
            self.details.append(f"{what}, which were left out ({len(names):,}): {', '.join(names)}")


def outcome_of(cases: Sequence[Case], classes: Sequence[str] = ()) -> Outcome:
    """In a model's `classes`, or else in the cases' own."""
    labels = [case.row.label for case in cases]
    if not isinstance(labels[0], str):
        times, events = np.array(labels).T
        return Survival(times, events > 0)
    names = list(classes or sorted(map(str, set(labels))))
    if unknown := [label for label in labels if label not in names]:
        cause = f"The table has the class {unknown[0]!r}, and the model has {', '.join(names)}."
        raise InputError("unknown_class", cause, "mapping", "Say which it is with {}.")
    return Classes(tuple(names), np.array([names.index(str(label)) for label in labels]))


def target_of(target: str | None, survival: str | Sequence[str] | None) -> str | tuple[str, str]:
    headings = survival.split(",") if isinstance(survival, str) else list(survival or ())
    if target and not headings:
        return target
    if target or len(headings) != 2:
        cause = "A slide model learns either classes from one column, or survival from two, as TIME,EVENT."
        raise UsageError("bad_option", cause, "survival" if headings else "target", "Name the column or columns in {}.")
    return headings[0].strip(), headings[1].strip()


def _case(slides: Sequence[tuple[Row, Bag]]) -> Case:
    """A patient with a slide in the test part is tested, and none of their slides trains."""
    slides = [(row, bag) for row, bag in slides if row.part == "test"] or slides
    bag = Bag.join([bag for _, bag in slides])
    marks = [hashlib.sha256(b"%d%b" % (size, read(slice(4)).tobytes())).hexdigest()[:12] for size, read in bag.slides]
    return Case(slides[0][0], bag, marks)


def _row(table: Table, number: int, cells: dict[str, str]) -> Row:
    if "split" in cells and cells["split"].lower() not in PARTS:
        raise table.error(number, f"the split {cells['split']!r} is not train, validation or test.")
    label: str | tuple[float, bool] = cells.get("target", "")
    if not label:
        time, event = _number(cells["time"]), _EVENTS.get(cells["event"].lower(), _number(cells["event"]))
        if not 0 <= time < math.inf:
            raise table.error(number, f"the time {cells['time']!r} is not a number of 0 or more.")
        if event not in (0, 1):
            raise table.error(number, f"the event is {cells['event']!r}. Write 1 for an event and 0 for none.")
        label = time, bool(event)
    part = PARTS.get(cells.get("split", "").lower(), "")
    return Row(cells.get("patient", cells["slide"]), label, cells.get("site", ""), part)


def _number(cell: str) -> float:
    try:
        return float(cell.removesuffix("%").replace(",", "."))
    except ValueError:
        return math.nan


def _refuse_numbers(labels: Sequence[str], heading: str) -> None:
    """Grades and scores are classes too. A measurement has many values, or few patients to each."""
    numbers = Counter(label for label in labels if not math.isnan(_number(label)))
    if len(numbers) > max(2, min(_MOST_NUMBERED_CLASSES, numbers.total() / 2)):
        raise InputError(
            "continuous_target",
            f"The column {heading!r} holds continuous numbers, {len(numbers):,} different ones, and a slide model "
            "predicts classes or survival. Group them in a new column, such as low and high.",
            "survival",
            "For a time to an event, use {}.",
        )
