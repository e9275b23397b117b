// Panning, zooming and painting, by mouse, fingers and keyboard.

const PANS = { ArrowLeft: [1, 0], ArrowRight: [-1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] };
const ZOOMS = { "+": 2, "=": 2, "-": 0.5 };
const WHEEL_UNITS = [1, 30, 400];

const middle = (points) => [0, 1].map((axis) => points.reduce((sum, point) => sum + point[axis], 0) / points.length);
const spread = ([a, b]) => Math.hypot(a[0] - b[0], a[1] - b[1]) || 1;

/**
 * `tool` has `pointAt(point or null)`, and for painting: `painting`, `paint(from, to)`, `endStroke(keep)` and `press()`.
 * Its points are the slide's.
 */
export function watchGestures(node, viewport, tool, signal) {
  const on = (name, listener) => node.addEventListener(name, listener, { signal, passive: false });
  const pointers = new Map();
  let stroke = false;

  const pointOf = ({ clientX, clientY }) => {
    const { x, y } = node.getBoundingClientRect();
    return [clientX - x, clientY - y];
  };
  const endStroke = (keep) => {
    if (stroke) tool.endStroke(keep);
    stroke = false;
  };

  on("pointerdown", (event) => {
    if (event.button > 1) return;
    node.setPointerCapture(event.pointerId);
    pointers.set(event.pointerId, pointOf(event));
    // The first finger of a pinch was not meant to paint.
    if (pointers.size > 1) return endStroke(false);
    const point = viewport.toSlide(pointOf(event));
    stroke = tool.painting && event.button === 0 && !event.shiftKey;
    if (stroke) tool.paint(point, point);
    tool.pointAt(point);
  });
  on("pointermove", (event) => {
    if (pointers.has(event.pointerId)) {
      const before = [...pointers.values()];
      const after = [...pointers.set(event.pointerId, pointOf(event)).values()];
      if (stroke) tool.paint(viewport.toSlide(before[0]), viewport.toSlide(after[0]));
      else viewport.pan(middle(after).map((value, axis) => value - middle(before)[axis]));
      if (after.length > 1) viewport.zoom(spread(after) / spread(before), middle(after));
    }
    tool.pointAt(viewport.toSlide(pointOf(event)));
  });
  for (const name of ["pointerup", "pointercancel"]) {
    on(name, (event) => {
      pointers.delete(event.pointerId);
      endStroke(name === "pointerup");
    });
  }
  // A finger leaves as soon as it is lifted, and its tile should stay.
  on("pointerleave", ({ pointerType }) => pointerType === "touch" || tool.pointAt(null));
  on("dblclick", (event) => tool.painting || viewport.zoom(2, pointOf(event)));
  on("wheel", (event) => {
    event.preventDefault();
    // A pinch on a touchpad comes as small turns of the wheel with Control held.
    const turn = event.deltaY * WHEEL_UNITS[event.deltaMode] * (event.ctrlKey ? 4 : 1);
    viewport.zoom(2 ** Math.max(-1, Math.min(1, -turn / 250)), pointOf(event));
  });
  on("keydown", (event) => {
    const { key } = event;
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    if (key === "Enter") return tool.press();
    if (PANS[key]) viewport.pan(PANS[key].map((sign) => sign * (event.shiftKey ? 10 : 60)));
    else if (ZOOMS[key]) viewport.zoom(ZOOMS[key]);
    else if (key === "0" || key === "Home") viewport.fit();
    else return;
    event.preventDefault();
    tool.pointAt(viewport.centre);
  });
}
