"""From bytes to RGB pixels to tiles at a model's scale, and stain maths."""
