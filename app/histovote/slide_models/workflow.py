"""Training, evaluating and calibrating a slide model, from a table of labels to a report and a published version."""

import shutil
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from histovote.arrays import Floats, Indices, evenly
from histovote.calibration.fit import fit_temperature, fit_threshold, supported_coverage
from histovote.data.grouping import components, group_numbers, merge_groups
from histovote.data.splits import fold_numbers
from histovote.errors import InputError
from histovote.evaluation.report import REPORT_FOLDER
from histovote.model.card import SlideCard, SlideTrust, Voter
from histovote.model.fusion import softmax
from histovote.model.slide_model import Answer, Familiar, Graphs, SlideModel, mean_tiles
from histovote.progress import Progress
from histovote.recipes.workflow import TrainRequest
from histovote.registry import Registry
from histovote.registry.disk import ENCODERS_IN_VERSION, copy_files
from histovote.registry.encoder import RECORD_FILE
from histovote.slide_models.cases import Case, Cases, outcome_of
from histovote.slide_models.ensemble import MEMBERS, Ensemble, fit_ensembles, slide_graph, tile_graph
from histovote.slide_models.members import Classes, Outcome
from histovote.slide_models.metrics import Scheme, Tested
from histovote.slide_models.pooling import pool
from histovote.slide_models.report import SlideEvaluation, measure_tests, write_report

FOLDS = 5
_LEAST = 3
_REFERENCE_CASES = 300
_NESTED = (
    "Members' weights, probabilities, plausible classes, risk groups and the check for unfamiliar slides were fitted "
    "within each fold's training patients, by cross-validation. Only the scaling of features, which uses no label, is "
    "shared by the folds."
)


@dataclass(frozen=True, eq=False)
class _Scored:
    """Cases with a model's logits, `[N,1+M,K]`, and the features that the check for unfamiliar slides reads."""

    cases: Sequence[Case]
    outcome: Outcome
    logits: Floats
    means: Floats
    members: list[Voter]

    def calibrate(self, rows: Indices, coverage: float | None = None) -> tuple[SlideTrust, Familiar]:
        outcome, logits, coverage = self.outcome[rows], self.logits[rows, 0], coverage or supported_coverage(len(rows))
        known = self.means[rows[evenly(len(rows), _REFERENCE_CASES)]]
        folds = [np.arange(len(known)) % FOLDS == fold for fold in range(FOLDS)]
        novelties = np.concatenate([Familiar.fit(known[~fold]).novelty(known[fold]) for fold in folds])
        # One case in a hundred passes the limit. The fewer the cases, the further the next may lie beyond them.
        usual, high = np.quantile(novelties, [0.5, 0.99])
        reference, limit = Familiar.fit(known), high + 15 / len(known) * (high - usual + 0.2)
        fitted: dict[str, object] = {"patients": len(rows), "novelty_limit": limit, "coverage": coverage}
        if isinstance(outcome, Classes):
            fitted["temperature"] = temperature = fit_temperature(logits, outcome.labels)
            fitted["threshold"] = fit_threshold(softmax(logits / temperature), outcome.labels, coverage)
        else:
            fitted["risk_cuts"] = np.quantile(logits, [1 / 3, 2 / 3]).tolist()
        return SlideTrust.model_validate(fitted), reference

    def test(self, rows: Indices, fold: int, trust: SlideTrust, reference: Familiar) -> Iterator[Tested]:
        for row, novelty in zip(rows, reference.novelty(self.means[rows]).tolist(), strict=True):
            answer = Answer.judge(self.logits[row], novelty, list(self.outcome.names), self.members, trust)
            yield Tested(self.cases[row], answer, fold)


def train(source: Cases, encoder_names: Sequence[str], request: TrainRequest) -> SlideEvaluation:
    """With `folds`, the recipe is only measured, and on all the cases."""
    (cases, encoders), progress = source.read_new(encoder_names), source.progress
    assert source.kind
    outcome, everyone = outcome_of(cases), np.arange(len(cases))
    training = np.array([bool(request.folds) or case.row.part != "test" for case in cases])
    _check_enough(outcome[training], request.folds or 0)

    def folds_of(groups: Indices, count: int) -> Indices:
        """-1 for the test part."""
        folds = np.full(len(cases), -1)
        folds[training] = fold_numbers(outcome.strata[training], groups[training], count, "slides")
        return folds

    # A slide that is listed under two patients ties them together.
    holders = np.repeat(everyone, [len(case.marks) for case in cases])
    marks = len(cases) + group_numbers([mark for case in cases for mark in case.marks])
    patients, sites = components(holders, marks, marks.max() + 1)[everyone], group_numbers([c.row.site for c in cases])
    by_site = folds_of(merge_groups(patients, sites), request.folds or FOLDS)
    schemes: dict[Scheme, Indices] = {"sites held out": by_site} if by_site.max() else {}
    if training.all():
        schemes["patients held out"] = folds_of(patients, request.folds or FOLDS)
    held_out = [(scheme, fold, folds == fold) for scheme, folds in schemes.items() for fold in range(folds.max() + 1)]
    held_out.append(("test part", 0, ~training))
    runs, bags = np.array([training & ~rows for _, _, rows in held_out]), [case.bag for case in cases]
    if runs.sum(1).min() < 2:
        raise InputError("cannot_split", "Nearly all patients have the same slide or site, so none can be held out.")
    pooled = pool(bags, training, source.kind.width, progress)
    ensembles = fit_ensembles(bags, pooled, outcome, runs, folds_of(patients, FOLDS).clip(0), progress)

    progress.step("Computing the figures")
    tested: dict[Scheme, list[Tested]] = defaultdict(list)
    means = mean_tiles(pooled.means, source.kind.width)
    for (scheme, fold, rows), run, ensemble in zip(held_out, runs, ensembles, strict=True):
        scored = _Scored(cases, outcome, ensemble.logits, means, _voters(ensemble))
        trust, reference = scored.calibrate(everyone[run])
        tested[scheme] += scored.test(everyone[rows], fold, trust, reference)
    source.notes.append(_NESTED)
    if not sites.any():
        source.notes.append("The table names no two sites, so these figures say nothing of another hospital's slides.")
    done = measure_tests(request.name, source, cases, outcome, tested, request.out)
    if request.folds:
        return done

    graphs = tile_graph(pooled.space, ensembles[-1]), slide_graph(ensembles[-1])
    card = SlideCard(
        name=request.name,
        target=source.target,
        classes=list(outcome.names),
        features=source.kind,
        encoders=[each.for_card() for each in encoders],
        members=scored.members,
        trust=trust,
        expected=Graphs(*(graph.load() for graph in graphs)).self_test(source.kind.width).tolist(),
        data={"patients": int(training.sum()), "slides": sorted(m for c in everyone[training] for m in cases[c].marks)},
    )
    with tempfile.TemporaryDirectory(prefix="histovote-") as scratch:
        for graph, name in zip(graphs, card.graph_files, strict=True):
            graph.write(Path(scratch, name))
        for encoder in encoders:
            encoder.put_into(Path(scratch))
            shutil.copyfile(encoder.folder / RECORD_FILE, Path(scratch, ENCODERS_IN_VERSION, encoder.name, RECORD_FILE))
        return _publish(request.registry, Path(scratch), card, reference, done)


def evaluate(model: SlideModel, source: Cases, part: str, out: Path | None, private: bool) -> SlideEvaluation:
    outcome = outcome_of(cases := source.read_for(model, part), model.card.classes)
    pooled = _pool(model, cases, source.progress)
    tested = [Tested(case, model.answer(own), 0) for case, own in zip(cases, pooled, strict=True)]
    return measure_tests(str(model), source, cases, outcome, {"these patients": tested}, out, private, model.card)


def calibrate(model: SlideModel, source: Cases, to: TrainRequest, coverage: float | None) -> SlideEvaluation:
    """The members stay. Each patient is measured with what the other folds give, and the version has all of them."""
    cases = source.read_for(model)
    card, outcome, everyone = model.card, outcome_of(cases, model.card.classes), np.arange(len(cases))
    if len(cases) < 2 * FOLDS:
        raise InputError("too_few", f"Calibration needs {2 * FOLDS} patients or more, and there are {len(cases)}.")
    pooled = np.array([*_pool(model, cases, source.progress)])
    logits = np.array([model.graphs.outputs(each)["logits"].T for each in pooled])
    scored = _Scored(cases, outcome, logits, mean_tiles(pooled, card.features.width), card.members)
    tested: list[Tested] = []
    folds = fold_numbers(outcome.strata, everyone, FOLDS, "slides")
    for fold in range(folds.max() + 1):
        tested += scored.test(everyone[folds == fold], fold, *scored.calibrate(everyone[folds != fold], coverage))
    source.notes.append(f"The members are those of {model}. Only calibration was fitted to these patients.")
    done = measure_tests(to.name, source, cases, outcome, {"patients held out": tested}, None, card=card)
    trust, reference = scored.calibrate(everyone, coverage)
    with tempfile.TemporaryDirectory(prefix="histovote-") as scratch:
        copy_files(model.folder, Path(scratch))
        card = SlideCard(**card.model_dump(exclude={"created", "name", "trust"}), name=to.name, trust=trust)
        return _publish(to.registry, Path(scratch), card, reference, done)


def _pool(model: SlideModel, cases: Sequence[Case], progress: Progress) -> Iterator[Floats]:
    advance = progress.step(f"Answering with {model}", len(cases), "patients")
    for case in cases:
        yield model.graphs.pool(case.bag)
        advance(1)


def _check_enough(outcome: Outcome, folds: int) -> None:
    counts = Counter(outcome.strata.tolist())
    if len(outcome.names) == 1:
        raise InputError("too_few", f"Every patient has the class {outcome.names[0]!r}, and a model needs two or more.")
    needed = dict(enumerate(map("the class {!r}".format, outcome.names))) or {1: "an event"}
    if few := [f"{counts[number]} with {what}" for number, what in needed.items() if counts[number] < _LEAST]:
        cause = f"Training needs {_LEAST} patients of each kind, and has {', '.join(few[:5])}."
        raise InputError("too_few", f"{cause} Add patients, join classes, or empty those cells.")
    if folds > min(counts.total(), 20):
        raise InputError("cannot_split", f"{counts.total():,} patients allow {min(counts.total(), 20)} folds at most.")


def _voters(ensemble: Ensemble) -> list[Voter]:
    described = zip(MEMBERS.items(), ensemble.parts.tolist(), strict=True)
    return [Voter(name=name, description=text, weight=round(part, 3)) for (name, text), part in described]


def _publish(
    registry: Registry, folder: Path, card: SlideCard, reference: Familiar, done: SlideEvaluation
) -> SlideEvaluation:
    np.savez(folder / card.novelty_file, centre=reference.centre, axes=reference.axes)
    write_report(folder / REPORT_FOLDER, done.contents, done.tested, private=True)
    version = registry.publish(folder, card.model_copy(update={"metrics": done.metrics}))
    return replace(done, title=str(version), version=version, report=done.report or version.folder / REPORT_FOLDER)
