"""The errors that several formats share, so that one cause always reads the same."""

from histovote.errors import InputError


def greyscale() -> InputError:
    return InputError("greyscale", "The image is greyscale, and H&E can only be read in colour. Export it as RGB.")


def multi_channel(found: str) -> InputError:
    return InputError(
        "multi_channel",
        f"The image has {found}, as a multi-channel or fluorescence image does. Only brightfield RGB can be read.",
    )


def z_stack(found: str) -> InputError:
    return InputError("z_stack", f"The image is a z-stack or a series: it has {found}. Export one plane as RGB.")


def truncated(kind: str) -> InputError:
    return InputError("truncated", f"The {kind} file is truncated: it ends too early. Copy or export it again.")


def check_channels(count: int) -> None:
    """Allow three colours, with or without a fourth sample for alpha or black ink."""
    if count in (1, 2):
        raise greyscale()
    if count not in (3, 4):
        raise multi_channel(f"{count} channels")
