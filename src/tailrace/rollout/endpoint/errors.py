"""Errors in OpenAI's shape. None of them is worth a retry."""

from tailrace._checks import describe
from tailrace.errors import InputError, LimitError

_LONGEST = 2000  # characters of a message, which may quote the request


class ApiError(Exception):
    """An HTTP status, with the `error` object that explains it."""

    def __init__(self, status: int, message: str, code: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.code, self.param = status, message, code, param

    @staticmethod
    def of(error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, LimitError):
            code = {"length": "context_length_exceeded", "ended": "episode_ended"}.get(error.reason)
            return ApiError(400, str(error), code or f"{error.reason}_limit_exceeded")
        if isinstance(error, InputError):
            return ApiError.invalid(str(error))
        return ApiError(500, describe(error), "server_error")

    @staticmethod
    def invalid(message: str, param: str | None = None) -> "ApiError":
        return ApiError(400, message, "invalid_value", param)

    @staticmethod
    def unsupported(param: str, why: str) -> "ApiError":
        return ApiError(400, f"{param} is not supported: {why}", "unsupported_parameter", param)

    def json(self) -> dict[str, str | None]:
        return {
            "message": _without_429(self.message[:_LONGEST]),
            "type": "invalid_request_error" if self.status < 500 else "server_error",
            "param": self.param and _without_429(self.param),
            "code": self.code,
        }


def _without_429(text: str) -> str:
    """smolagents takes any error with these digits for a rate limit, and sleeps for minutes before a retry."""
    return text.replace("429", "4_29")
