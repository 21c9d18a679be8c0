"""The Executor in front of the built-in engine."""

from tokentide.engine.ticket import Ticket
from tokentide.errors import InvalidRequestError
from tokentide.executors.child_process import ChildProcessExecutor
from tokentide.request import Request
from tokentide.settings import Placement, Settings

_WHOLE_DEVICE = Placement()


class BuiltinExecutor(ChildProcessExecutor):
    def __init__(self, settings: Settings, placement: Placement = _WHOLE_DEVICE) -> None:
        self._role = placement.role
        super().__init__("tokentide.engine.process", settings, placement)

    def _check(self, request: Request) -> None:
        super()._check(request)
        if request.context_only and self._role != "context":
            raise InvalidRequestError("context_only needs an executor of the context pool")
        ticket = request.handoff.state if request.handoff else None
        if request.handoff and not (
            isinstance(ticket, Ticket) and ticket.kv_layout == self._info.kv_layout
        ):
            raise InvalidRequestError(f"handoff must come from a {self._info.kv_layout}")
