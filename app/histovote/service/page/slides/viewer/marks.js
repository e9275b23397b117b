// What is drawn over a slide's map: the user's labels, and outlines.

/** `labels` gives `[tile, colour]` pairs. Each tile gets a dot, so that its tissue and its answer still show. */
export function drawLabels(context, viewport, answers, labels) {
  context.strokeStyle = "#fff";
  for (const [tile, colour] of labels) {
    const [x, y, width, height] = viewport.toCanvas(answers.box(tile.cell));
    if (x + width < 0 || y + height < 0 || x > context.canvas.width || y > context.canvas.height) continue;
    const radius = Math.max(2, Math.min(9, width / devicePixelRatio / 3.5)) * devicePixelRatio;
    context.beginPath();
    context.arc(x + width / 2, y + height / 2, radius, 0, 2 * Math.PI);
    context.fillStyle = colour;
    context.lineWidth = radius / 3;
    context.fill();
    context.stroke();
  }
}

/** White on black, which shows on any colour. */
export function drawOutline(context, box) {
  for (const [colour, width] of [
    ["#1d2129", 4],
    ["#fff", 2],
  ]) {
    Object.assign(context, { strokeStyle: colour, lineWidth: width * devicePixelRatio });
    context.strokeRect(...box);
  }
}
