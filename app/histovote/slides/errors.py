"""Turning what the slide libraries raise into an InputError, which fails one slide and not its cohort."""

from collections.abc import Iterator
from contextlib import contextmanager

from histovote.errors import HistovoteError, InputError


def corrupt(cause: object) -> InputError:
    return InputError("corrupt_slide", f"The slide is corrupt, incomplete or of an unsupported kind: {cause}.")


def unclear_layout(cause: str) -> InputError:
    advice = "Export each scanned area as an RGB OME-TIFF of its own, as QuPath can."
    return InputError("unclear_layout", f"{cause}. {advice}")


def wrong_colours(cause: str) -> InputError:
    advice = "Export it again as RGB, from the scanner's own file."
    return InputError("wrong_colours", f"The slide's colours are not those of a brightfield scan: {cause}. {advice}")


@contextmanager
def reading() -> Iterator[None]:
    try:
        yield
    except HistovoteError:
        raise
    except OSError as error:
        raise InputError("unreadable", f"The file can't be read: {error.strerror or error}.") from error
    except Exception as error:  # Parsers and codecs report damage with every type there is.
        raise corrupt(str(error) or type(error).__name__) from error
