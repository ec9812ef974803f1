"""Server startup and shutdown."""

import gc
import signal
import socket
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lcerank.config.server import ServerConfig
from lcerank.errors import InputError, require_extra
from lcerank.progress import log_message
from lcerank.reranking.reranker import Reranker
from lcerank.storage.artifacts import StrPath
from lcerank.workflows.pipeline import MODEL_SETTING_NAMES, Pipeline, describe_rerank_routes, is_fit_output

type ServedModel = str | Path | Sequence[str | Path] | Reranker | Pipeline

_KEEP_ALIVE_SECONDS = 75  # Above a load balancer's usual 60, so that it never reuses a connection that is closing.


class Server:
    """A context manager that serves at `url` from a background thread. Exiting waits for the requests in progress.

    `model` is an argument of `Reranker.load`, the output of `fit`, a `Reranker` or a `Pipeline`. `settings` are those
    of `ServerConfig`, such as `host` and `port` (0 selects a free port), and of `Pipeline.load`.
    """

    def __init__(self, model: ServedModel, index: StrPath | None = None, **settings: Any) -> None:
        with require_extra("serve"):
            import uvicorn

            from lcerank.serving.access import AccessPolicy
            from lcerank.serving.app import create_app
            from lcerank.serving.http_protocol import ChunkLimitedProtocol
            from lcerank.serving.metrics import Metrics
            from lcerank.serving.service import ScoringService

        config = ServerConfig.pop_from(settings)
        self._family, self._address = _resolve_address(config.host, config.port)
        access_policy = AccessPolicy.from_environment(self._address[0], config.no_key)
        self.reranker, self.pipeline = _load_model(model, index, settings)
        metrics = Metrics()
        self._service = ScoringService(self.reranker, metrics)
        uvicorn_config = uvicorn.Config(
            create_app(self._service, self.pipeline, access_policy, config, metrics),
            http=ChunkLimitedProtocol,
            lifespan="off",
            ws="none",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            access_log=False,  # A path or a query string can contain user text.
            log_config=None,
            server_header=False,
        )
        self._uvicorn = uvicorn.Server(uvicorn_config)
        self._stopped: Future[None] = Future()

    def __enter__(self) -> Server:
        """Return once the model is warm. Until then /health responds with 200, and /ready with 503."""
        listener = _create_listener(self._family, self._address)
        host, port = listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        threading.Thread(target=self._run_event_loop, args=(listener,), name="lcerank-server", daemon=True).start()
        try:
            self._service.warm_up()
            if self.pipeline:
                self.pipeline.retrieve_candidates("warm up", 1)
        except BaseException:
            self.__exit__()
            raise
        self._service.is_ready = True
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._uvicorn.should_exit = True
        self.wait()

    def wait(self) -> None:
        """Block until the server has stopped."""
        while not self._stopped.done():
            with suppress(TimeoutError):  # Without a timeout, a signal delivered to another thread is never handled.
                self._stopped.exception(timeout=0.2)
        self._stopped.result()

    def _run_event_loop(self, listener: socket.socket) -> None:
        try:
            with listener:
                self._uvicorn.run([listener])
            self._stopped.set_result(None)
        except BaseException as error:
            self._stopped.set_exception(error)


def serve(model: ServedModel, index: StrPath | None = None, **settings: Any) -> None:
    """Run a `Server` until Ctrl-C or SIGTERM. A second signal does not wait for the requests in progress."""
    server = Server(model, index, **settings)
    with _treat_sigterm_as_interrupt(), server:
        gc.freeze()  # A body with many containers triggers a full collection, which would scan all of torch's objects.
        log_message(describe_rerank_routes(server.reranker))
        if server.pipeline:
            log_message(f"/search: {server.pipeline}")
        log_message(
            f"Ready at {server.url}. The routes are at /docs{', and a search page at /' if server.pipeline else ''}."
        )
        with suppress(KeyboardInterrupt):
            server.wait()
        log_message("Finishing the requests in progress.")


@contextmanager
def _treat_sigterm_as_interrupt() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _load_model(
    model: ServedModel, index: StrPath | None, settings: dict[str, Any]
) -> tuple[Reranker, Pipeline | None]:
    if isinstance(model, Reranker | Pipeline):
        if index is not None or settings:
            raise InputError(f"`{next(iter(settings), 'index')}` does not apply to a loaded model. Remove it.")
        return (model, None) if isinstance(model, Reranker) else (model.reranker, model)
    if index is not None or is_fit_output(model):
        pipeline = Pipeline.load(model, index, **settings)
        return pipeline.reranker, pipeline
    if invalid_names := [name for name in settings if name not in MODEL_SETTING_NAMES]:
        message = f"`{invalid_names[0]}` is not a model setting. To search, pass an index or the output of fit."
        raise InputError(message)
    return Reranker.load(model, **settings), None


def _resolve_address(host: str, port: int) -> tuple[socket.AddressFamily, Any]:
    """Return the socket family and address of `host`, preferring IPv4."""
    try:
        address_infos = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except OSError, UnicodeError:
        raise InputError(f"Cannot resolve `host` {host!r}. Pass a local address, such as 127.0.0.1.") from None
    family, *_, address = min(address_infos, key=lambda entry: entry[0] != socket.AF_INET)
    return family, address


def _create_listener(family: socket.AddressFamily, address: Any) -> socket.socket:
    try:
        listener = socket.create_server(address, family=family)
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise InputError(f"Cannot listen on {address[0]}:{address[1]}: {reason}. Use another port or host.") from None
    # Connections inherit this option. Without it, Nagle's algorithm delays a response's body by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
