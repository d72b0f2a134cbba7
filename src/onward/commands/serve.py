"""`onward serve`: answer HTTP requests with a run or an export."""

import ipaddress
import logging
import socket
import threading
from typing import Annotated, Any

import torch
from pydantic import Field, PositiveInt

from onward.config.compose import compose_options
from onward.config.request import Request
from onward.config.schema import Auto, Section
from onward.engine.errors import OnwardError, UserError, import_extra
from onward.engine.hardware.devices import choose_accelerator
from onward.engine.resume.signals import Stopped, stop_request
from onward.inference.batcher import Batcher, Limits
from onward.inference.loading import (
    as_predictor,
    name_of,
    open_model,
    reads_files,
    unmasked,
    use_threads,
)
from onward.inference.predictor import Predictor

log = logging.getLogger(__name__)
POLL_SECONDS = 0.05


class Batches(Section):
    batch_size: PositiveInt


class Device(Section):
    accelerator: str


class ServeOptions(Section):
    ckpt_path: str
    run_dir: str | None
    host: Annotated[str, Field(min_length=1)]
    port: Annotated[int, Field(ge=0, lt=2**16)]
    top_k: PositiveInt
    reject: Annotated[float, Field(gt=0, lt=1)] | None
    threads: PositiveInt | Auto
    data: Batches
    trainer: Device
    limits: Limits


def run(request: Request) -> None:
    options = compose_options(ServeOptions, request)
    uvicorn: Any = import_extra("uvicorn", "serve", "onward serve")
    for module in ("fastapi", "python_multipart"):
        import_extra(module, "serve", "onward serve")
    from onward.inference.server import application

    predictor, name = _predictor(options, request)
    app = application(
        Batcher(predictor, options.data.batch_size), options.limits, options.top_k, name
    )
    with _listen(options.host, options.port) as listener, stop_request.deferred():
        host, port, *_ = listener.getsockname()
        if not ipaddress.ip_address(host).is_loopback:
            log.warning("Whoever reaches %s can use the model: there is no password.", host)
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        log.info("Serving %s at %s\nTry it at %s/docs, or with:", name, url, url)
        log.info("  curl --data-binary @FILE %s/predict", url)
        config = uvicorn.Config(app, log_config=None, access_log=False, ws="none")
        _serve_until_stopped(uvicorn.Server(config), listener)


def _predictor(options: ServeOptions, request: Request) -> tuple[Predictor, str]:
    use_threads(options.threads)
    saved = open_model(options.ckpt_path, options.run_dir)
    if not reads_files(saved, request.trusted):
        raise UserError(
            f"{name_of(saved)} is not a classifier of files, so a request cannot be its input.",
            "Call it from a server of your own: onward.load(path) returns the module.",
        )
    device = choose_accelerator(options.trainer.accelerator)
    predictor = as_predictor(unmasked(saved, request), device, request.trusted)
    with torch.inference_mode():  # a model that cannot answer fails now, not at the first request
        predictor.checked_forward(predictor.example(1).to(device))
    return predictor.rejecting(options.reject) if options.reject else predictor, name_of(saved)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise UserError(
            f"Cannot listen on host={host} port={port}: {error.strerror}.",
            "Give an address of this machine and a free port. port=0 takes any.",
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # connections inherit it
    return listener


def _serve_until_stopped(server: Any, listener: socket.socket) -> None:
    """In a thread, uvicorn leaves the signals to us. It finishes the requests that have begun."""
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    while thread.is_alive() and not stop_request.signal_number:
        thread.join(POLL_SECONDS)
    if not stop_request.signal_number:
        raise OnwardError("The server has ended by itself.", "The traceback above says why.")
    log.info("Stopping, once the requests in flight are answered.")
    server.should_exit = True
    thread.join()
    raise Stopped(stop_request.signal_number)
