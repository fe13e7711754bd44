"""`binac serve`: the engine on the caller's thread, where users' code may rely on signals, and uvicorn beside it."""

import ipaddress
import signal
import socket
import threading
from collections.abc import Callable
from types import FrameType

import uvicorn

from binac_fast.errors import Interrupted, UserError
from binac_fast.inference.batcher import Batcher
from binac_fast.inference.endpoint import make_app
from binac_fast.inference.solver import Solver
from binac_fast.runs.start import Start
from binac_fast.runs.stored import run_of
from binac_fast.trainer.signals import STOPS


class Server:
    def __init__(self, solver: Solver, listener: socket.socket, name: str, key: str) -> None:
        host, port = listener.getsockname()[:2]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        self._listener, self._batcher = listener, Batcher(solver)
        app = make_app(self._batcher, name, key)
        self._http = uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off", server_header=False))

    def run(self) -> None:
        """Serve until `stop` has been called and the requests in flight are answered."""
        thread = threading.Thread(target=self._http.run, args=([self._listener],), daemon=True)
        thread.start()
        self._batcher.run(thread.is_alive)

    def stop(self) -> None:
        self._http.should_exit = True


def serve(start: Start, host: str, port: int, name: str | None, key: str, say: Callable[[str], None]) -> None:
    """SIGINT or SIGTERM stops it once the requests in flight are answered, and a second one at once."""
    name = name or _name(start)
    with listen(host, port, key) as listener, Solver(start) as solver:
        solver.describe(say)
        server = Server(solver, listener, name, key)

        def at_once(number: int, _: FrameType | None) -> None:
            raise Interrupted(number, "stopped, with requests unanswered")

        def stop(*_: object) -> None:
            server.stop()
            for number in STOPS:
                signal.signal(number, at_once)

        handlers = {number: signal.signal(number, stop) for number in STOPS}
        try:
            say(f"Serving the model {name!r} at {server.url}" + ("" if key else ", without a key"))
            server.run()
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)


def listen(host: str, port: int, key: str) -> socket.socket:
    if not (key.isascii() and key.isprintable()):
        raise UserError("the API key must be printable ASCII")
    if not 0 <= port < 2**16:
        raise UserError(f"--port {port} is not between 0 and 65535")
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
        if not (key or ipaddress.ip_address(address[0]).is_loopback):
            raise UserError(f"--host {host} lets other machines in, so it needs a key: set BINAC_API_KEY")
        return socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise UserError(f"cannot listen on {host}, port {port}: {getattr(error, 'strerror', error)}") from None


def _name(start: Start) -> str:
    """Name the served model after the folder that the user gave."""
    if start.path is None:
        return start.config.model.rstrip("/").rpartition("/")[2]
    run = run_of(start.path).resolve()
    return run.parent.name if run.name == "run" and not (run / "checkpoints").exists() else run.name  # in an export
