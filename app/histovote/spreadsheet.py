"""Text that is safe to open in a spreadsheet."""


def cell(text: str) -> str:
    """`text`, behind an apostrophe if a spreadsheet would take it for a formula."""
    return f"'{text}" if text.startswith(("\t", "\r", "\n")) or text.lstrip().startswith(tuple("=+-@")) else text
