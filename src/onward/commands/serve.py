"""`onward serve`: answer HTTP requests with a run or an export."""

import gc
import ipaddress
import logging
import math
import socket
import threading
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PositiveInt

from onward.config.compose import compose_options
from onward.config.request import Request
from onward.config.schema import Auto, Section
from onward.config.settings import Recall
from onward.engine.errors import OnwardError, UserError, import_extra
from onward.engine.hardware.cores import available_cores, threads_from_environment
from onward.engine.resume.signals import Stopped, stop_request
from onward.inference.batcher import Batcher, Limits
from onward.inference.manifests import name_of
from onward.inference.predictor import Predictor
from onward.inference.without_torch import find_onnx, lean_predictor

log = logging.getLogger(__name__)
POLL_SECONDS = 0.05
USUAL_BATCH = 32
# On a CPU, a batch of an ONNX export gets the memory that its weights leave of ROOM.
ROOM, BYTES_A_NUMBER = 70e6, 60
LEAST_NUMBERS = 3 * 224 * 224


class Batches(Section):
    batch_size: PositiveInt | Auto


class Device(Section):
    accelerator: str


class ServeOptions(Section):
    ckpt_path: str
    run_dir: str | None
    host: Annotated[str, Field(min_length=1)]
    port: Annotated[int, Field(ge=0, lt=2**16)]
    top_k: PositiveInt
    reject: Annotated[float, Field(gt=0, lt=1)] | None
    recall: Recall = None
    threads: PositiveInt | Auto
    data: Batches
    trainer: Device
    limits: Limits


def run(request: Request) -> None:
    options = compose_options(ServeOptions, request)
    uvicorn: Any = import_extra("uvicorn", "serve", "onward serve")
    for module in ("starlette", "python_multipart"):
        import_extra(module, "serve", "onward serve")
    from onward.inference.server import server_config

    predictor, name, batch_size = _without_torch(options) or _with_torch(options, request)
    predictor = predictor.with_recall(options.recall)
    if options.reject:
        predictor = predictor.rejecting(options.reject)
    if isinstance(options.data.batch_size, int):
        batch_size = options.data.batch_size
    config = server_config(Batcher(predictor, batch_size), options.limits, options.top_k, name)
    _allow_more_open_files()
    with _listen(options.host, options.port) as listener, stop_request.deferred():
        host, port, *_ = listener.getsockname()
        if not ipaddress.ip_address(host).is_loopback:
            log.warning("Whoever reaches %s can use the model: there is no password.", host)
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        log.info("%s", "\n".join([f"Serving {name} at {url}", *predictor.operating_point()]))
        log.info("Try it at %s/docs, or with:", url)
        log.info("  curl --data-binary @FILE %s/predict", url)
        _serve_until_stopped(uvicorn.Server(config), listener)


def _without_torch(options: ServeOptions) -> tuple[Predictor, str, int] | None:
    """The predictor of an ONNX export, its name, and the batch size that suits it."""
    device, threads = options.trainer.accelerator, options.threads
    if not (export := find_onnx(Path(options.ckpt_path), device)):
        return None
    gc.collect()  # the command line collects rarely, for speed. Here memory counts for more
    gc.set_threshold(700)
    if not isinstance(threads, int):
        threads = threads_from_environment() or available_cores()
    if not (predictor := lean_predictor(export, device, threads, bool(options.reject))):
        return None
    session, size = predictor.forward.session, USUAL_BATCH
    if not predictor.forward.is_on_gpu:
        numbers = max(LEAST_NUMBERS, (ROOM - export[0].stat().st_size) / BYTES_A_NUMBER)
        size = min(size, max(1, int(numbers / math.prod(session.get_inputs()[0].shape[1:]))))
    return predictor, name_of(export), size


def _with_torch(options: ServeOptions, request: Request) -> tuple[Predictor, str, int]:
    import torch

    from onward.engine.hardware.devices import choose_accelerator
    from onward.inference.loading import (
        as_predictor,
        open_model,
        reads_files,
        unmasked,
        use_threads,
    )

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
    return predictor, name_of(saved), USUAL_BATCH


def _allow_more_open_files() -> None:
    """Each connection takes one or two, and the usual soft limit is 1,024, or 256 on macOS."""
    with suppress(ImportError, ValueError):  # Windows has no such limit
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 10240 if hard == resource.RLIM_INFINITY else hard  # macOS allows no more
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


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
