// One model's result for a slide, as the service gives it: its job, its tiles' answers and the files that are drawn.

import { request, requestJson } from "../client/api.js";
import { isSlideModel, refOf } from "../common/wording.js";
import { answersForSlides } from "../model/settings.js";
import { Answers } from "./answers.js";
import { isActive } from "./jobs.js";
import { FineMap } from "./viewer/fine-map.js";
import { ShareMap } from "./viewer/share-map.js";
import { TileMap } from "./viewer/tile-map.js";

/**
 * `{job, answers, tileMap, fineMap, shareMap, complete}` of the result that the slide shows, or of `model`. The large
 * parts of an `earlier` one are kept for as long as the service says that they are the same.
 */
export async function readResult(id, model, earlier, signal) {
  const read = (part, query) => requestJson(`slides/${id}${part}`, { query: { model, ...query }, signal });
  const job = await read("");
  job.wholeSlide = isSlideModel(job.summary) || answersForSlides(job.model.name);
  const key = JSON.stringify([job.revision, job.model, job.options, job.tile]);
  const result = { ...(earlier?.key === key && earlier), key, job };

  if (job.tile && !job.wholeSlide) {
    const answers = (result.answers ??= new Answers(job));
    result.tileMap ??= new TileMap(answers);
    while (answers.tiles.length < job.progress.done) {
      const found = await read("/answers", { start: answers.tiles.length });
      // Someone has changed the slide since its job was read, and the workspace's revision will tell.
      if (!found.x.length || (!model && found.revision !== job.revision)) break;
      answers.add(found);
    }
  }
  result.complete = !isActive(job) && (!result.answers || result.answers.tiles.length >= job.progress.done);

  const hashes = JSON.stringify(job.summary?.files);
  if (hashes !== result.hashes) {
    Object.assign(result, { hashes, fineMap: null, shareMap: null });
    const query = { model: refOf(job.model) };
    if (job.files.includes("outlines.geojson")) {
      result.fineMap = new FineMap(job, (await read("/outlines.geojson", query)).features);
    } else if (isSlideModel(job.summary) && job.size) {
      const { blob } = await request(`slides/${id}/tiles.csv`, { query, signal });
      result.shareMap = new ShareMap(job, await blob.text());
    }
  }
  signal.throwIfAborted();
  return result;
}
