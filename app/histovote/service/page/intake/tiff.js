// Telling a slide from an image by the directories of its TIFF file, without reading its pixels.

const [WIDTH, HEIGHT, TILE_WIDTH, SUB_IMAGES] = [256, 257, 322, 330];
const SHORT = 3;
const LONG = 4;
/** A smaller image is a region, whatever it is stored with. */
const LEAST_SIDE = 2000;
/** A level is not much smaller than the one before it, as a camera's thumbnail is. */
const MOST_STEP = 8;
const MOST_TAGS = 200;

/** Whether a large image has smaller copies of itself after it or below it. */
export async function hasPyramid(file) {
  try {
    const [first, second] = await firstImages(file);
    if (!(Math.max(first.get(WIDTH), first.get(HEIGHT)) >= LEAST_SIDE)) return false;
    const step = first.get(WIDTH) / second?.get(WIDTH);
    return first.has(SUB_IMAGES) || (step > 1 && (step <= MOST_STEP || first.has(TILE_WIDTH)));
  } catch {
    // It is sent as an image, and the service says what is wrong with it.
    return false;
  }
}

/** The tags of up to two images, each a Map to their first values. BigTIFF has wider offsets and counts. */
async function firstImages(file) {
  const read = async (start, length) => new DataView(await file.slice(start, start + length).arrayBuffer());
  const header = await read(0, 16);
  const little = header.getUint8(0) === 0x49;
  const number = (view, at, bytes) => Number(view[bytes === 8 ? "getBigUint64" : `getUint${8 * bytes}`](at, little));
  const [wide, counter] = number(header, 2, 2) === 43 ? [8, 8] : [4, 2];
  const entry = 4 + 2 * wide;
  const images = [];
  for (let offset = number(header, wide, wide); offset && images.length < 2;) {
    const view = await read(offset, counter + MOST_TAGS * entry + wide);
    const end = counter + number(view, 0, counter) * entry;
    const tags = new Map();
    for (let at = counter; at < end; at += entry) {
      const bytes = { [SHORT]: 2, [LONG]: 4 }[number(view, at + 2, 2)] ?? wide;
      tags.set(number(view, at, 2), number(view, at + 4 + wide, bytes));
    }
    images.push(tags);
    offset = number(view, end, wide);
  }
  return images;
}
