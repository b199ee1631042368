"""A Modbus TCP coil module implemented from the protocol specification, so that it shares no code with the driver."""

import contextlib
import socket
import struct
import threading
import time


class TcpCoilServer:
    """A module that starts with every coil on, as after a crash. Replace `filter_reply` to inject faults."""

    def __init__(self, coil_count):
        self.active_coils = set(range(coil_count))
        self.writes = []  # the time, and the coils that are on after the write
        self.filter_reply = lambda reply: reply
        self._server = socket.create_server(("127.0.0.1", 0))
        self.port = self._server.getsockname()[1]
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def close(self):
        self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()

    def wait_until(self, condition):
        deadline_s = time.monotonic() + 90
        while not condition():
            assert time.monotonic() < deadline_s
            time.sleep(0.002)

    def has_fired(self):
        return any(active_coils for _, active_coils in self.writes)

    def _accept_connections(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve_connection, args=(self._server.accept()[0],), daemon=True).start()

    def _serve_connection(self, peer):
        with peer, peer.makefile("rb") as stream, contextlib.suppress(OSError):
            while header := stream.read(7):
                request = stream.read(int.from_bytes(header[4:6], "big") - 1)
                function, address, count = struct.unpack(">BHH", request[:5])
                assert function == 15
                bits = int.from_bytes(request[6:], "little")
                written = set(range(address, address + count))
                turned_on = {coil for coil in written if bits >> (coil - address) & 1}
                self.active_coils = self.active_coils - written | turned_on
                self.writes.append((time.monotonic(), self.active_coils))
                if reply := self.filter_reply(request[:5]):
                    peer.sendall(header[:4] + struct.pack(">HB", len(reply) + 1, header[6]) + reply)
