"""Whether a server's memory grows with the connections that it has served. Linux only."""

import re
from pathlib import Path

from .measuring import row, table
from .servers import new_connections, server


def main():
    table("connections served", "resident kB")
    with server("our_asgi_server") as (process, port):
        for served in range(20_000, 100_001, 20_000):
            new_connections(port, 20_000)
            status = Path(f"/proc/{process.pid}/status").read_text()
            resident = int(re.search(r"VmRSS:\s*(\d+)", status)[1])
            row(f"{served:,}", f"{resident:,}")
