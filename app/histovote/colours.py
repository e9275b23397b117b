"""One colour for each class, the same on the page, in a slide's map and in QuPath."""

import colorsys

Colour = tuple[int, int, int]

REJECTED: Colour = (70, 70, 70)
ZONES: list[Colour] = [(0, 0, 0), (130, 0, 200), (0, 90, 40), (120, 60, 0)]
HOTSPOT: Colour = (230, 0, 120)
OPACITY = 0.62

# Okabe and Ito's colours, which colour-blind readers can tell apart, and then some that differ from those.
_PALETTE: list[Colour] = [
    (213, 62, 0),
    (0, 158, 115),
    (240, 165, 0),
    (0, 84, 178),
    (204, 121, 167),
    (86, 190, 240),
    (240, 228, 66),
    (200, 210, 190),
    (110, 30, 140),
    (130, 80, 30),
    (150, 220, 60),
    (255, 0, 200),
]


def class_colours(count: int) -> list[Colour]:
    return _PALETTE[:count] + [_spaced(number) for number in range(count - len(_PALETTE))]


def _spaced(number: int) -> Colour:
    red, green, blue = colorsys.hsv_to_rgb(number * 0.618034 % 1, 0.85 - 0.2 * (number % 3), 0.9 - 0.3 * (number % 2))
    return round(red * 255), round(green * 255), round(blue * 255)
