"""The `default` recipe: embed the tiles once, fit a head on each encoder, and calibrate by cross-validation."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from histovote.arrays import Floats, Indices, Pixels, evenly
from histovote.calibration.fit import fit_calibration, shortfalls
from histovote.calibration.ood.fit import fit_ood
from histovote.data.duplicates.hashes import write_seen_keys
from histovote.data.groups import numbered
from histovote.data.labelled import LabelledTiles
from histovote.data.splits.partition import Split
from histovote.data.tile_store import in_batches
from histovote.errors import InputError
from histovote.evaluation.scoring import predictions_from_scores
from histovote.heads.embedder import Embedder
from histovote.heads.folds import Folds, assign_folds, in_steps
from histovote.heads.linear import LinearHead, Scaler, fit_head
from histovote.heads.report import fold_notes, out_of_fold_predictions
from histovote.heads.settings import HeadsRecipe
from histovote.heads.views import count_views
from histovote.model.card import Gate, Graph, Member
from histovote.model.ood.image_stats import image_stats
from histovote.model.ood.rejection import probe_scores, read_probes, reject
from histovote.model.scores import Scores
from histovote.names import DeviceChoice, Precision
from histovote.progress import Progress
from histovote.registry.encoder import StoredEncoder
from histovote.runtime.rows import join, take
from histovote.runtime.threads import spread
from histovote.training.dataset import READING_COSTS, Dataset, fit_stain, store_dataset
from histovote.training.gate import passes
from histovote.training.pipeline import Assembled, Job, Trained, draft_card, run_job
from histovote.training.work_folder import work_folder

_MOST_IMAGES = 2400
_PASSES = 800
"""The synthetic tiles that rejection and the scale check are fitted on."""

_GATE_TILES = 500

_EMBEDDING, _REJECTION, _FITTING, _REPORTING = "Embedding", "Fitting rejection", "Fitting heads", "Writing the results"


def train_heads(data: LabelledTiles, recipe: HeadsRecipe, job: Job, device: DeviceChoice = "auto") -> Trained:
    encoders = [job.registry.encoders.get(name) for name in recipe.encoders]
    quick = all(encoder.bundled for encoder in encoders)
    views = recipe.views or (count_views(len(data), _MOST_IMAGES) if quick else 1)
    # Rough milliseconds of one core.
    each = sum(7 if encoder.bundled else 200 for encoder in encoders)
    plan = {step: cost * len(data) for step, cost in READING_COSTS.items()} | {
        _EMBEDDING: each * len(data) * views,
        _REJECTION: (each + 3) * _PASSES + len(data),
        _FITTING: len(encoders) * job.runs * (1500 + len(data) * views),
        _REPORTING: 5000 + len(data),
    }
    with work_folder(job.registry, job.name) as work, Progress(plan) as progress:
        dataset = store_dataset(data, recipe, work, progress)
        _check_classes(dataset)
        trainer = _Trainer(job, dataset, recipe, encoders, views, work, progress, device)
        return run_job(job, dataset, recipe, trainer.assemble)


def _check_classes(dataset: Dataset) -> None:
    data = dataset.data
    for label in np.unique(data.labels):
        if len(np.unique(dataset.summary.copies[data.labels == label])) < 2:
            raise InputError(
                "too_few_tiles",
                f"The class {data.classes[label]!r} has only one tile, or only copies of one. Each class needs two "
                "different tiles at least, and 20 or more to be learnt well.",
            )


class _Trainer:
    """Holds what all folds and repeats share: the embeddings, and rejection."""

    def __init__(
        self,
        job: Job,
        dataset: Dataset,
        recipe: HeadsRecipe,
        encoders: list[StoredEncoder],
        views: int,
        work: Path,
        progress: Progress,
        device: DeviceChoice,
    ) -> None:
        self.job, self.dataset, self.views, self.work, self.progress = job, dataset, views, work, progress
        self.folder = work / "draft"
        shutil.rmtree(self.folder, ignore_errors=True)
        self.stain = fit_stain(dataset, recipe, np.arange(len(dataset.data)))
        advance = progress.step(_EMBEDDING, len(dataset.data) * views * len(encoders), "embeddings")
        self.open = partial(
            Embedder,
            draft=self.folder,
            registry_root=job.registry.root,
            tile_size=dataset.tile_size,
            stain=self.stain,
            device=device,
        )
        self.embedders = spread(self.open, encoders)
        self.embeddings = [
            embedder.store(dataset.tiles, views, work / f"embeddings-{number}.npy", advance)
            for number, embedder in enumerate(self.embedders)
        ]

    def assemble(self, recipe: HeadsRecipe, split: Split, run: int) -> Assembled:
        dataset, data = self.dataset, self.dataset.data
        rows = np.union1d(split.train, split.validation)
        labels, wanted = data.labels[rows], recipe.split
        groups = numbered(data.groups)[rows] if data.groups and wanted.by_group is True else None
        copies = dataset.summary.copies[rows] if wanted.leak_guard else rows
        folds = assign_folds(labels, copies, groups, wanted.folds, recipe.seed)
        own = [each.view((rows[:, None] * self.views + np.arange(self.views)).ravel()) for each in self.embeddings]
        if not run:
            self._fit_rejection(rows, [Scaler.fit(each) for each in own], recipe.seed)
            self.progress.step(_FITTING, self.job.runs * len(own), "heads")

        def fit(member: int) -> LinearHead:
            scratch = self.work / f"components-{member}.npy"
            head = fit_head(own[member], labels, folds, len(data.classes), recipe.penalty, scratch)
            self.progress.advance()
            return head

        with threadpool_limits(1):
            heads = spread(fit, range(len(own)))
        scores = self._scores(heads, rows, folds.of_tile)
        trust = fit_calibration(
            scores.members,
            labels,
            recipe.fusion,
            recipe.coverage,
            rejection=self.rejection,
            scale=self.scale,
            rejected=scores.rejections > 0,
        )
        members = [self._member(number, head, rows, folds) for number, head in enumerate(heads)]
        card = draft_card(self.job.name, dataset, recipe, split, members, self.stain)
        card = card.model_copy(update={"trust": trust})
        notes = [*split.notes, *shortfalls(trust, card, labels)]

        if run + 1 == self.job.runs:
            self.progress.step(_REPORTING)
            write_seen_keys(self.folder, dataset.summary.keys[rows])
        if len(split.test):
            tested = self._scores(heads, split.test, np.full(len(split.test), -1))
            predictions = predictions_from_scores(
                card, data, dataset.summary, tested, test=split.test, train=rows, grouped=bool(wanted.by_group)
            )
            return Assembled(self.folder, card, predictions, notes)
        predictions = out_of_fold_predictions(card, dataset, rows, scores, folds, groups is not None)
        return Assembled(self.folder, card, predictions, [*notes, *fold_notes(folds, card.classes)])

    def _fit_rejection(self, rows: Indices, scalers: list[Scaler], seed: int) -> None:
        """Once, on the first run's training tiles, and then find which of all tiles it rejects."""
        tiles, advance = self.dataset.tiles, self.progress.step(_REJECTION, _PASSES)

        def features(batch: Pixels) -> dict[int, Floats]:
            found = {number: scalers[number](each.embed(batch)) for number, each in enumerate(self.embedders)}
            advance(len(batch))
            return found

        stats = join([image_stats(batch) for batch in in_batches(tiles)])
        self.rejection, self.scale = fit_ood(
            features,
            tiles.view(rows),
            self.dataset.data.labels[rows],
            take(stats, rows),
            self.folder,
            has_mpp=self.dataset.mpp is not None,
            seed=seed,
            passes=_PASSES,
        )
        for embedder in self.embedders:
            embedder.unload()
        outlier_scores = None
        if self.rejection.probes:
            probes = read_probes(self.folder / self.rejection.probes.file)
            batches = in_steps(np.arange(len(tiles)))
            scaled = ({n: scaler(self._embedded(n, batch)) for n, scaler in enumerate(scalers)} for batch in batches)
            outlier_scores = np.concatenate([probe_scores(probes, batch) for batch in scaled])
        self.rejections, self.blank = reject(stats, outlier_scores, self.rejection), stats.blank

    def _embedded(self, member: int, rows: Indices) -> Floats:
        return self.embeddings[member][rows * self.views]

    def _scores(self, heads: list[LinearHead], rows: Indices, fits: Indices) -> Scores:
        members = [
            np.stack([head.probabilities(self._embedded(n, batch), fit) for n, head in enumerate(heads)], axis=1)
            for batch, fit in zip(in_steps(rows), in_steps(fits), strict=True)
        ]
        return Scores(np.concatenate(members), self.rejections[rows], self.blank[rows], np.zeros(len(rows), np.bool_))

    def _member(self, number: int, head: LinearHead, rows: Indices, folds: Folds) -> Member:
        embedder = self.embedders[number]
        encoder, file = embedder.encoder, f"{embedder.encoder.name}.head.onnx"
        (self.folder / file).write_bytes(head.graph(embedder.output, embedder.has_map).SerializeToString())
        gates: dict[Precision, Gate | None] = dict.fromkeys(embedder.files)
        if "int8" in gates and embedder.precision != "int8" and not self.job.measures:
            gates["int8"] = self._gate(number, head, rows, folds)
        return Member(
            name=encoder.name,
            graphs={
                precision: Graph(file=file, encoder_file=embedder.files[precision], gate=gate)
                for precision, gate in gates.items()
                if gate is None or passes(gate)
            },
            description=f"A linear head on {len(head.weights):,} features",
            encoder=encoder.for_card().model_copy(update={"input_size": embedder.input_size}),
        )

    def _gate(self, member: int, head: LinearHead, rows: Indices, folds: Folds) -> Gate:
        """How the head's out-of-fold labels change when the encoder runs in int8."""
        chosen = evenly(len(rows), _GATE_TILES)
        tested, fits, encoder = rows[chosen], folds.of_tile[chosen], self.embedders[member].encoder
        advance = self.progress.step(f"Checking {encoder.name} in int8", len(tested))
        cheap = self.open(encoder, precision="int8").store(
            self.dataset.tiles.view(tested), 1, self.work / "int8.npy", advance
        )
        exact, found = (head.probabilities(x, fits).argmax(1) for x in (self._embedded(member, tested), cheap[:]))
        labels = self.dataset.data.labels[tested]
        change = float(np.mean(found == labels) - np.mean(exact == labels))
        return Gate(agreement=float(np.mean(found == exact)), accuracy_change=change, tiles=len(tested))
