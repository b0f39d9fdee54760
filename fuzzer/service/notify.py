"""systemd's notify and watchdog protocol."""

import contextlib
import os
import socket
import sys


class Notifier:
    def __init__(self) -> None:
        # Taken out of the environment, so that workers can't answer for us.
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address

    def send(self, **fields: object) -> None:
        if sys.platform == "win32" or not self._address:
            return
        lines = (f"{name.upper()}={' '.join(str(value).split())}" for name, value in fields.items())
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as line:
            line.setblocking(False)
            line.sendto("\n".join(lines).encode(), self._address)
