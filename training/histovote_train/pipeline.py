"""Training with a recipe that fine-tunes whole networks."""

from histovote.data.labelled import LabelledTiles
from histovote.data.splits.partition import Split
from histovote.progress import Progress
from histovote.training.dataset import store_dataset
from histovote.training.work_folder import work_folder
from histovote.training.workflow import Assembled, Trained, TrainRequest, draft_card, run_request
from histovote_train.assembly import calibrate_and_test, fit_and_export
from histovote_train.config.settings import Recipe
from histovote_train.external import read_external, with_external_figures
from histovote_train.fitting.allocator import keep_freed_memory
from histovote_train.fitting.progress import say
from histovote_train.parents import inherit_seen, resolve_parents, without_seen
from histovote_train.run import start_run


def fine_tune(data: LabelledTiles, recipe: Recipe, request: TrainRequest) -> Trained:
    keep_freed_memory()
    resolved, parents = resolve_parents(recipe, request.registry)
    external = {name: read_external(settings, data.classes) for name, settings in recipe.external.items()}
    with work_folder(request.registry, request.name) as work:
        with Progress() as progress:
            dataset = store_dataset(data, recipe, work, progress)

        def train_one(seeded: Recipe, split: Split, number: int) -> Assembled:
            if request.measures:
                say(f"Run {number + 1} of {request.runs}")
            for parent in parents:
                split = without_seen(split, dataset, seeded, parent)
            run, stain = start_run(dataset, seeded.model_copy(update={"members": resolved.members}), split, work)
            members = fit_and_export(run, work / "draft")
            card = draft_card(request.name, dataset, seeded, split, members, stain)
            inherit_seen(work / "draft", parents)
            done = calibrate_and_test(run, dataset, split, work / "draft", card)
            return done if request.measures else with_external_figures(done, external)

        return run_request(request, dataset, recipe, train_one)
