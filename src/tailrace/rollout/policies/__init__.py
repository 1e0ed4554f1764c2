"""Where and when each sample runs. Users choose a policy by name; the interface is private."""

from collections.abc import Callable

from tailrace.errors import InputError
from tailrace.rollout.policies.base import Policy
from tailrace.rollout.policies.simple import Contiguous, LeastInFlight, Tiled
from tailrace.rollout.records import Slot

POLICIES: dict[str, type[Policy]] = {
    "contiguous": Contiguous,
    "tiled": Tiled,
    "least-in-flight": LeastInFlight,
}
DEFAULT = "least-in-flight"


def choose(name: str) -> Callable[[list[Slot]], Policy]:
    if name not in POLICIES:
        raise InputError(f"unknown policy {name!r}: choose from {', '.join(POLICIES)}")
    return POLICIES[name]
