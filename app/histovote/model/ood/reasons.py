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
