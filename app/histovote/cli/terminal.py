"""Text that is safe to show on a terminal."""


def printable(text: str) -> str:
    """File names and other people's cards may hold line breaks, or escape codes."""
    return text if text.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
