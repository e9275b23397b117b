// Which tiles a stroke of the brush touches.

/** The tiles within `reach` cells of the line between two points of the slide. */
export function* tilesAlong(answers, from, to, reach) {
  const steps = Math.max(1, Math.ceil((2 * Math.hypot(to[0] - from[0], to[1] - from[1])) / Math.min(...answers.side)));
  for (let step = 0; step <= steps; step++) {
    const [across, down] = answers.cellAt(from.map((value, axis) => value + ((to[axis] - value) * step) / steps));
    for (let y = down - reach; y <= down + reach; y++) {
      for (let x = across - reach; x <= across + reach; x++) {
        const tile = answers.inCell([x, y]);
        if (tile) yield tile;
      }
    }
  }
}
