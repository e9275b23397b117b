"""Why a tile is rejected or not `confident`: a code for programs, and a sentence for people."""

REASONS = {
    "": "",
    "colourless": "It has no colour: it may be a greyscale image or a document.",
    "stain": "Its colours are not those of H&E: it may be another stain, or a photograph.",
    "blank": "It is blank, and the model has no class for empty glass.",
    "blur": "It is too blurred to classify.",
    "noise": "It looks like noise, not tissue.",
    "unfamiliar": "Its texture is unlike the tissue that the model was trained on.",
}
"""For rejection. Stored scans hold a reason's place here."""

REASON_CODES = tuple(REASONS)

WRONG_SCALE = (
    "The image states no scale, and its tissue does not look like the scale that was assumed. "
    "Give its mpp (micrometres per pixel): about 0.25 at 40x, 0.5 at 20x, 1 at 10x and 2 at 5x."
)

SENTENCES = {code: sentence or None for code, sentence in REASONS.items()} | {
    "scale": WRONG_SCALE,
    "unlike": "It is unlike the tiles that the model was calibrated on: it may be of another organ, lab or scale.",
    "slide": "The slide as a whole is unlike the model's tissue.",
}
"""For every code in a `Judgement`. The last three leave a tile its label, and make it `uncertain`."""
