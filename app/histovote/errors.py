"""The errors that histovote raises on purpose. The CLI and the service each translate them in one place."""


class HistovoteError(Exception):
    """A failure with a stable `code` for programs and a `message` that names the cause for people."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


class InputError(HistovoteError):
    """An image, a slide or a set of labelled tiles can't be used."""


class UsageError(HistovoteError):
    """An option, a setting or a name is wrong."""


class NotFoundError(HistovoteError):
    """No registry holds that model, version or alias."""


class ModelError(HistovoteError):
    """A version is corrupt, fails its checks or can't be written."""


class DeviceError(HistovoteError):
    """The device that was asked for doesn't work."""
