// The length of a scale bar.

/** `{microns, text}`: a round length of at most `most` micrometres. */
export function roundLength(most) {
  const power = 10 ** Math.floor(Math.log10(most));
  const microns = Number((([5, 2].find((first) => first * power <= most) ?? 1) * power).toPrecision(1));
  return { microns, text: microns >= 1000 ? `${microns / 1000} mm` : `${microns} µm` };
}
