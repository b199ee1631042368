"""Requests that arrive while the daemon is still opening the machine."""

from pathlib import Path
from unittest.mock import Mock

from seedline.edge.gateway.actions import MachineAction
from seedline.edge.gateway.messages import MachineReply, MachineRequest
from seedline.tools.runners import daemon


def test_start_is_rejected_only_if_sent_before_first_status(monkeypatch):
    start = MachineRequest(MachineAction.START, None, "PLC")
    queue = [(1, start)]
    gateway = Mock()
    gateway.poll_request = lambda: queue.pop(0) if queue else None
    gateway.publish_message = lambda *_: queue.append((2, start))  # a client responds to the status immediately
    for name in ("MaintenanceController", "resume_lot", "run_loop_with_console"):
        monkeypatch.setattr(daemon, name, lambda *_: None)
    daemon._MachineDaemon(Mock(), Path(), gateway, lambda: False, [])._run_machine(Mock(), Mock())  # noqa: SLF001
    gateway.send_reply.assert_called_once_with(1, MachineReply(False, "The machine was not ready. Try again."))
    assert queue == [(2, start)]
