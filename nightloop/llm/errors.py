"""The ways in which a request to a chat endpoint fails, by what its sender should do next."""

from nightloop.errors import NightloopError


class NoAnswerError(NightloopError):
    """One prompt got no usable answer. Another may do better."""


class OutageError(NoAnswerError):
    """The endpoint is down or busy, so the same request may succeed later."""

    def __init__(self, message: str, pause: float = 0.0, is_unreachable: bool = False) -> None:
        super().__init__(message)
        self.pause = pause
        """The seconds that the endpoint asks us to wait."""
        self.is_unreachable = is_unreachable
        """Whether not even a connection was made."""


class UnfinishedError(OutageError):
    """The request was sent, and no whole reply came. It may still be charged for."""


class BadRequestError(NoAnswerError):
    """The endpoint refused this request."""

    def __init__(self, message: str, complaint: str) -> None:
        super().__init__(message)
        self.complaint = complaint
        """The body of its reply."""


class ContextError(NoAnswerError):
    """The prompt and the room for its reply do not fit in the model's context."""

    def __init__(self, message: str, context: int | None) -> None:
        super().__init__(message)
        self.context = context
        """Its size in tokens, if the endpoint told it."""


class AccessError(NightloopError):
    """The key, the address or the model's name is wrong, or the account is empty. No other prompt would do better."""
