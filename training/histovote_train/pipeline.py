"""Training with a recipe that fine-tunes whole networks."""

from histovote.data.labelled import LabelledTiles
from histovote.data.splits.partition import Split
from histovote.progress import Progress
from histovote.training.dataset import READING_COSTS, store_dataset
from histovote.training.pipeline import Assembled, Job, Trained, run_job
from histovote.training.work_folder import work_folder
from histovote_train.assembly import assemble
from histovote_train.config.settings import Recipe
from histovote_train.fitting.progress import say


def fine_tune(data: LabelledTiles, recipe: Recipe, job: Job) -> Trained:
    with work_folder(job.registry, job.name) as work:
        with Progress(READING_COSTS) as progress:
            dataset = store_dataset(data, recipe, work, progress)

        def assemble_run(seeded: Recipe, split: Split, run: int) -> Assembled:
            if job.measures:
                say(f"Run {run + 1} of {job.runs}")
            return assemble(job.name, dataset, seeded, split, work)

        return run_job(job, dataset, recipe, assemble_run)
