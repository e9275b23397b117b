"""The `default` recipe: embed the tiles once, fit a head on each encoder, and calibrate by cross-validation."""

import operator
import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from histovote.arrays import Floats, Indices, Pixels, evenly
from histovote.calibration.fit import fit_calibration, shortfalls
from histovote.calibration.ood import fit_ood, reference_rows
from histovote.data.grouping import group_numbers, merge_groups
from histovote.data.labelled import LabelledTiles
from histovote.data.seen import write_seen_keys
from histovote.data.splits import Split
from histovote.data.tile_store import DiskArray, in_batches, stored_image_stats
from histovote.errors import InputError
from histovote.evaluation.scoring import predictions_from_scores
from histovote.heads.adaptation.exemplars import Exemplars, choose_exemplars, write_exemplars
from histovote.heads.cached_embedder import CachedEmbedder, embed
from histovote.heads.folds import Folds, assign_folds, fit_weights, fold_notes, out_of_fold_predictions, row_batches
from histovote.heads.head import Head, Scaler, fit_head
from histovote.heads.outlines import map_weights
from histovote.heads.recipe import HeadsRecipe
from histovote.heads.views import count_views, in_views
from histovote.imaging.stain import normalise
from histovote.model.card import Gate, Graph, Member
from histovote.model.members import stain_colours
from histovote.model.ood import Checks, Features
from histovote.model.scores import Scores
from histovote.names import DeviceChoice
from histovote.progress import Progress
from histovote.recipes.dataset import Dataset, fit_stain, store_dataset
from histovote.recipes.precision_gate import compare_labels, passes
from histovote.recipes.workflow import Assembled, Trained, TrainRequest, draft_card, run_request, work_folder
from histovote.registry.encoder import StoredEncoder
from histovote.runtime.tables import join, take
from histovote.runtime.threads import parallel_map
from histovote.slides.training_tiles.outlined import OutlinedTiles

_MOST_IMAGES = 4800
"""A small set gets more views of each tile, up to this many images in all."""

_PASSES = 660
"""The synthetic tiles that rejection and the scale check are fitted on. A slow encoder on a small set gets fewer."""

_GATE_TILES = 500


def train_heads(
    data: LabelledTiles, recipe: HeadsRecipe, request: TrainRequest, device: DeviceChoice = "auto"
) -> Trained:
    encoders = [request.registry.encoders.get(name) for name in recipe.encoders]
    with work_folder(request.registry, request.name) as work, Progress() as progress:
        dataset = store_dataset(data, recipe, work, progress)
        _check_classes(dataset)
        trainer = _Trainer(request, dataset, recipe, encoders, work, progress, device)
        return run_request(request, dataset, recipe, trainer.assemble)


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
        request: TrainRequest,
        dataset: Dataset,
        recipe: HeadsRecipe,
        encoders: list[StoredEncoder],
        work: Path,
        progress: Progress,
        device: DeviceChoice,
    ) -> None:
        self.request, self.dataset, self.work, self.progress = request, dataset, work, progress
        self.quick = all(encoder.bundled for encoder in encoders)
        self.views = recipe.views or (count_views(len(dataset.data), _MOST_IMAGES) if self.quick else 1)
        self.folder = work / "draft"
        shutil.rmtree(self.folder, ignore_errors=True)
        self.stain = fit_stain(dataset, recipe, np.arange(len(dataset.data)))
        self.open = partial(
            CachedEmbedder,
            draft=self.folder,
            registry_root=request.registry.root,
            tile_size=dataset.tile_size,
            stain=self.stain,
            device=device,
        )
        self.embedders = parallel_map(self.open, encoders)
        self.embeddings = self._embed("Embedding", self.embedders, dataset.tiles, self.views)
        self.plain = [each.view(slice(0, None, self.views)) for each in self.embeddings]
        """The embeddings of the tiles as they are."""

    def _embed(self, step: str, embedders: list[CachedEmbedder], tiles: DiskArray, views: int) -> list[DiskArray]:
        """`[N * views, D]` for each encoder: each tile's views, one after another."""
        advance = self.progress.step(step, len(tiles) * views, "images")

        def side_by_side() -> Iterator[Floats]:
            for batch in in_views(tiles, views, 64 if self.quick else 16):
                yield np.hstack(embed(embedders, batch))
                advance(len(batch))

        joined, ends = DiskArray.write(self.work, side_by_side()), np.cumsum([0, *(each.width for each in embedders)])
        return [DiskArray.write(self.work, (rows[:, a:b] for rows in in_batches(joined))) for a, b in pairwise(ends)]

    def assemble(self, recipe: HeadsRecipe, split: Split, run: int) -> Assembled:
        dataset, data = self.dataset, self.dataset.data
        rows = np.union1d(split.train, split.validation)
        labels, wanted = data.labels[rows], recipe.split
        groups = group_numbers(data.groups)[rows] if data.groups and wanted.by_group is True else None
        copies = dataset.summary.copies[rows] if wanted.leak_guard else rows
        folds = assign_folds(labels, copies, groups, wanted.folds, recipe.seed)
        own = [each.view((rows[:, None] * self.views + np.arange(self.views)).ravel()) for each in self.embeddings]
        steps: list[Callable[[], Any]] = [
            partial(fit_head, each, labels, folds, len(data.classes), recipe.penalty, self.work) for each in own
        ]
        if not run:
            steps.insert(0, partial(self._fit_rejection, rows, own, recipe.seed))
        elif run == 1:
            self.progress.step("Cross-validating", self.request.runs - 1, "runs")
        heads: list[Head] = parallel_map(operator.call, steps)[-len(own) :]
        self.progress.advance(bool(run))
        weights = fit_weights(self._scores(heads, rows, folds.of_tile).members, labels, folds)
        heads = [head.times(factors) for head, factors in zip(heads, weights.T, strict=True)]
        scores = self._scores(heads, rows, folds.of_tile)
        trust = fit_calibration(scores, labels, recipe.fusion, recipe.coverage, self.rejection, self.scale)
        outlined = None
        if not self.request.measures:
            outlined = OutlinedTiles.read(data.subset(rows), dataset.tile_size, dataset.mpp)
        members = [self._write(n, head, outlined, self._gate(n, head, rows, folds)) for n, head in enumerate(heads)]
        card = draft_card(self.request.name, dataset, recipe, split, members, self.stain)
        card = card.model_copy(update={"trust": trust})
        notes = [*split.notes, *shortfalls(trust, card, labels)]

        if run + 1 == self.request.runs:
            self.progress.step("Writing the results")
            write_seen_keys(self.folder, dataset.summary.keys[rows])
            chosen = rows[choose_exemplars(labels)]
            features = {n: head.scaler(self.plain[n][chosen]) for n, head in enumerate(heads)}
            colours = stain_colours(normalise(dataset.tiles[chosen], self.stain))
            write_exemplars(self.folder, Exemplars(data.labels[chosen], features, colours))
        if len(split.test):
            tested = self._scores(heads, split.test, np.full(len(split.test), -1))
            predictions = predictions_from_scores(
                card, data, dataset.summary, tested, test=split.test, train=rows, grouped=bool(wanted.by_group)
            )
            return Assembled(self.folder, card, predictions, notes)
        predictions = out_of_fold_predictions(card, dataset, rows, scores, folds, groups is not None)
        return Assembled(self.folder, card, predictions, [*notes, *fold_notes(folds, card.classes)])

    def _fit_rejection(self, rows: Indices, own: list[DiskArray], seed: int) -> None:
        """Only once, on the first run's training tiles. `checked` then says which of all tiles it rejects."""
        dataset, data, scalers = self.dataset, self.dataset.data, [Scaler.fit(each) for each in own]
        passes = _PASSES if self.quick else int(np.clip(len(data), _PASSES // 2, _PASSES))
        advance = self.progress.step("Fitting heads and rejection", passes)

        def run(batch: Pixels) -> list[dict[str, Floats]]:
            found = zip(scalers, embed(self.embedders, batch), strict=True)
            advance(len(batch))
            return [{"features": scaler(embeddings)} for scaler, embeddings in found]

        def features(places: Indices) -> Features:
            return {number: scaler(self.plain[number][places]) for number, scaler in enumerate(scalers)}

        stats, copies = stored_image_stats(dataset.tiles), dataset.summary.copies
        groups = merge_groups(copies, group_numbers(data.groups)) if data.groups else copies
        self.rejection, self.scale = fit_ood(
            run,
            dataset.tiles.view(rows),
            data.labels[rows],
            take(stats, rows),
            features(rows[reference_rows(take(stats, rows))]),
            self.folder,
            has_mpp=dataset.mpp is not None,
            groups=groups[rows],
            seed=seed,
            passes=passes,
        )
        checks = Checks(self.folder, self.rejection, self.scale)

        def scores(places: Indices) -> Scores:
            seen, found = take(stats, places), features(places) if checks.members else {}
            empty, none = np.empty((len(places), 0, 0), np.float32), np.zeros_like(seen.blank)
            return Scores(empty, checks.rejections(seen, found), seen.blank, none, novelty=checks.novelty(found))

        self.checked = join([*map(scores, row_batches(np.arange(len(data))))])
        for embedder in self.embedders:
            embedder.unload()

    def _scores(self, heads: list[Head], rows: Indices, fits: Indices) -> Scores:
        members = [
            np.stack([head.probabilities(self.plain[n][batch], fit) for n, head in enumerate(heads)], axis=1)
            for batch, fit in zip(row_batches(rows), row_batches(fits), strict=True)
        ]
        return replace(self.checked[rows], members=np.concatenate(members))

    def _gate(self, member: int, head: Head, rows: Indices, folds: Folds) -> Gate | None:
        embedder, chosen = self.embedders[member], evenly(len(rows), _GATE_TILES)
        if "int8" not in embedder.files or embedder.precision == "int8" or self.request.measures:
            return None
        tested, cheap = rows[chosen], self.open(embedder.encoder, precision="int8")
        found = self._embed(f"Checking {cheap.encoder.name} in int8", [cheap], self.dataset.tiles.view(tested), 1)[0][:]
        answers = (head.probabilities(each, folds.of_tile[chosen]) for each in (found, self.plain[member][tested]))
        cheaply, exactly = (each.argmax(1) for each in answers)
        return compare_labels(cheaply, exactly, self.dataset.data.labels[tested])

    def _write(self, member: int, head: Head, outlined: OutlinedTiles | None, int8: Gate | None) -> Member:
        """`int8` is that graph's gate, unless the head was fitted on it or it has none."""
        embedder, encoder = self.embedders[member], self.embedders[member].encoder
        file = f"{encoder.name}.head.onnx"
        head.write(self.folder / file, embedder.output, map_weights(embedder, head, outlined, self.progress))
        graphs = {
            precision: Graph(file=file, encoder_file=encoder_file, gate=int8 if precision == "int8" else None)
            for precision, encoder_file in embedder.files.items()
        }
        return Member(
            name=encoder.name,
            graphs={precision: graph for precision, graph in graphs.items() if not graph.gate or passes(graph.gate)},
            description=f"A linear head on {len(head.weights):,} features",
            encoder=encoder.for_card().model_copy(update={"input_size": embedder.input_size}),
        )
