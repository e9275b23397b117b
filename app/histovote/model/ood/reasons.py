"""Why a tile is rejected: a code for programs, and a sentence for people."""

REASONS = {
    "": "",
    "colourless": "It has no colour: it may be a greyscale image or a document.",
    "stain": "Its colours are not those of H&E: it may be another stain, or a photograph.",
    "blank": "It is blank, and the model has no class for empty glass.",
    "blur": "It is too blurred to classify.",
    "noise": "It looks like noise, not tissue.",
    "unfamiliar": "Its texture is unlike the tissue that the model was trained on.",
}

REASON_CODES = tuple(REASONS)

WRONG_SCALE = (
    "The image states no scale, and its tissue does not look like the scale that was assumed. "
    "Give its mpp (micrometres per pixel): about 0.25 at 40x, 0.5 at 20x, 1 at 10x and 2 at 5x."
)
"""Why a tile that is not rejected is not `confident` either."""
