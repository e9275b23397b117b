// What the page adds to OpenSeadragon's panning and zooming: pointing, painting, and keys that point too.

const PANS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const ZOOMS = { "+": 2, "=": 2, "-": 0.5 };

/** `tool` has `pointAt(point or null)`, and for painting: `painting`, `paint(from, to)`, `endStroke(keep)` and `press()`. */
export function watchGestures(picture, tool, signal) {
  const { osd } = picture;
  const on = (name, listener) => osd.canvas.addEventListener(name, listener, { signal });
  const pointOf = (event) =>
    picture.toSlide(OpenSeadragon.getMousePosition(event).minus(OpenSeadragon.getElementOffset(osd.canvas)));
  /** The last point of the stroke that is being painted. */
  let last = null;
  /** The keys point at the middle, wherever it comes to rest. */
  let byKeys = false;

  const endStroke = (keep) => {
    if (last) tool.endStroke(keep);
    last = null;
  };
  const pointAtMiddle = () => byKeys && tool.pointAt(picture.toSlide(osd.viewport.getContainerSize().divide(2)));

  on("pointerdown", (event) => {
    // The first finger of a pinch was not meant to paint.
    if (!event.isPrimary) return endStroke(false);
    const point = pointOf(event);
    last = tool.painting && event.button === 0 && !event.shiftKey ? point : null;
    if (last) tool.paint(point, point);
    tool.pointAt(point);
  });
  on("pointermove", (event) => {
    byKeys = false;
    const point = pointOf(event);
    if (last) tool.paint(last, point);
    last &&= point;
    tool.pointAt(point);
  });
  on("pointerup", () => endStroke(true));
  on("pointercancel", () => endStroke(false));
  // A finger leaves as soon as it is lifted, and its tile should stay.
  on("pointerleave", ({ pointerType }) => pointerType === "touch" || tool.pointAt(null));
  osd.addHandler("canvas-drag", (event) => (event.preventDefaultAction = last !== null));
  osd.addHandler("canvas-double-click", (event) => (event.preventDefaultAction = tool.painting));
  osd.addHandler("viewport-change", pointAtMiddle);

  on("blur", () => (byKeys = false));
  on("keydown", (event) => {
    const { key } = event;
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    if (key === "Enter") return tool.press();
    if (PANS[key]) picture.pan(PANS[key].map((sign) => sign * (event.shiftKey ? 10 : 60)));
    else if (ZOOMS[key]) picture.zoom(ZOOMS[key]);
    else if (key === "0" || key === "Home") picture.fit();
    else return;
    event.preventDefault();
    byKeys = true;
    pointAtMiddle();
  });
}
