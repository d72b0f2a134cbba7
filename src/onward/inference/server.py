"""The HTTP interface of `onward serve`. A request gives only bytes: never a path, nor a URL."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any

import uvicorn
import yaml
from pydantic import BaseModel
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from onward.engine.hardware.cores import available_cores
from onward.engine.text import printable
from onward.inference.batcher import Batcher, Limits
from onward.inference.connections import Connections
from onward.inference.predictor import TooLarge

PAGE, API = (Path(__file__).with_name(name) for name in ("docs.html", "openapi.yaml"))
IN_MEMORY = 2**15  # bytes. A longer body waits in a temporary file
CHUNK = 2**16
RETRY = {"Retry-After": "1"}
Handler = Callable[[Request], Awaitable[Response]]


class Answer(BaseModel):
    """A classifier gives `label`, `confidence` and `top`, and a regression `value`."""

    label: str | None = None
    confidence: float | None = None
    top: list[tuple[str, float]] | None = None
    labels: list[str] | None = None
    value: float | None = None
    known: bool | None = None


class Answers(BaseModel):
    """In the order of the files."""

    predictions: list[Answer]


def server_config(batcher: Batcher, limits: Limits, top_k: int, model: str) -> uvicorn.Config:
    service, api = _Service(batcher, limits, top_k, model), yaml.safe_load(API.read_bytes())
    about = ", ".join(f"limits.{key}={value:g}" for key, value in limits.to_dict().items())
    api["info"]["description"] = f"Serving with {about}."
    api["paths"]["/predict"]["post"]["parameters"][0]["schema"]["default"] = top_k
    schema = Answers.model_json_schema(ref_template="#/components/schemas/{model}")
    api["components"] = {"schemas": schema.pop("$defs") | {"Answers": schema}}
    routes = [
        _route("POST", "/predict", service.predict, "top_k"),
        _route("GET", "/health", service.health),
        _route("GET", "/openapi.json", _always(JSONResponse(api))),
        _route("GET", "/docs", _always(HTMLResponse(PAGE.read_bytes()))),
    ]
    app = Starlette(routes=routes, exception_handlers={HTTPException: _refusal})
    http: Any = Connections(AutoHTTPProtocol, limits)
    return uvicorn.Config(app, http=http, ws="none", log_config=None, access_log=False)


def _route(method: str, path: str, handler: Handler, *parameters: str) -> Route:
    async def endpoint(request: Request) -> Response:
        request.state.connection.restart_clock()
        if unknown := [name for name in request.query_params if name not in parameters]:
            fix = f"{path} takes {'only ' + ', '.join(parameters) if parameters else 'none'}."
            raise HTTPException(422, printable(f"{unknown[0]} is not a query parameter. {fix}"))
        return await handler(request)

    return Route(path, endpoint, methods=[method])


def _always(response: Response) -> Handler:
    return lambda _: asyncio.sleep(0, response)


async def _refusal(_: Request, error: Any) -> Response:
    return JSONResponse({"detail": error.detail}, error.status_code, error.headers)


class _Service:
    """It runs on the event loop alone, so its count needs no lock."""

    def __init__(self, batcher: Batcher, limits: Limits, top_k: int, model: str) -> None:
        self.batcher, self.limits, self.top_k, self.model = batcher, limits, top_k, model
        self.queued = 0
        self.decoders = ThreadPoolExecutor(threads := max(2, available_cores()), "decode")
        self.bodies_in_memory = asyncio.Semaphore(threads)

    async def health(self, _: Request) -> Response:
        is_full = self.queued >= self.limits.queue
        facts = {
            "status": "full" if is_full else "ok",
            "model": printable(self.model),
            "classes": self.batcher.predictor.classes,
            "limits": self.limits.to_dict(),
            "queued": self.queued,
            "scored": self.batcher.scored,
            "batches": self.batcher.batches,
        }
        return JSONResponse(facts, 503, RETRY) if is_full else JSONResponse(facts)

    async def predict(self, request: Request) -> Response:
        top_k = request.query_params.get("top_k", str(self.top_k))
        if not re.fullmatch(r"0*[1-9][0-9]{0,17}", top_k):
            raise HTTPException(422, printable(f"top_k={top_k} is not a whole number above 0."))
        self._require_room(1)
        with SpooledTemporaryFile(IN_MEMORY) as body:
            await self._receive(request, body)  # an upload may stall, so it has no place yet
            with request.state.connection.waiting_for_server():
                answers = await _while_connected(request, self._answer(request, body, int(top_k)))
        return Response(answers.model_dump_json(exclude_none=True), media_type="application/json")

    async def _receive(self, request: Request, body: IO[bytes]) -> None:
        most, length = self.limits.body_mb * 1e6, int(request.headers.get("content-length", 0))
        try:
            async with asyncio.timeout(self.limits.upload_seconds):
                more = True
                while more and max(length, body.tell()) <= most:  # a chunked body has no length
                    more = _stored(await request.receive(), body)
        except (TimeoutError, ClientDisconnect):
            why = f"The body was not whole after {self.limits.upload_seconds:g} s."
            raise HTTPException(408, why, {"Connection": "close"}) from None
        except OSError as error:
            why = f"The server's TMPDIR cannot hold the body: {error.strerror}. Try again."
            raise HTTPException(503, why, RETRY) from None
        if max(length, body.tell()) > most:
            raise HTTPException(413, f"The body is over the limit of {most / 1e6:g} MB.")
        body.seek(0)

    async def _answer(self, request: Request, body: IO[bytes], top_k: int) -> Answers:
        with ExitStack() as held:
            held.enter_context(self._places(1))
            async with self.bodies_in_memory:
                files = await self._files(request, body)
                held.enter_context(self._places(len(files) - 1))
                items = {name: await self._prepare(name, files.pop(name)) for name in list(files)}
            try:
                futures = self.batcher.submit(list(items.values()), top_k)
                outcomes = await asyncio.gather(*map(asyncio.wrap_future, futures))
            except Exception as error:
                raise HTTPException(500, "The model failed. The server's log says why.") from error
        usable = map(_usable, outcomes, items)
        return Answers(predictions=[Answer(**asdict(outcome)) for outcome in usable])

    def _require_room(self, count: int) -> None:
        if self.queued + count > self.limits.queue:
            why = f"The queue is full: limits.queue={self.limits.queue}. Try again."
            raise HTTPException(503, why, RETRY)

    @contextmanager
    def _places(self, count: int) -> Iterator[None]:
        self._require_room(count)
        self.queued += count
        try:
            yield
        finally:
            self.queued -= count

    async def _files(self, request: Request, body: IO[bytes]) -> dict[str, bytes]:
        """By the name that a message gives each. A form's text fields are ignored."""
        if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
            return {"The body": body.read()}

        async def receive() -> dict[str, Any]:
            chunk = await asyncio.sleep(0, body.read(CHUNK))  # other requests get their turn
            return {"type": "http.request", "body": chunk, "more_body": bool(chunk)}

        most_files, most_bytes = max(1000, self.limits.queue), int(self.limits.body_mb * 1e6)
        stored = Request(request.scope, receive)
        async with stored.form(max_files=most_files, max_part_size=most_bytes) as form:
            parts = (part for _, part in form.multi_items() if not isinstance(part, str))
            # A browser sends a file field that was left empty, too.
            if not (uploads := [part for part in parts if part.filename or part.size]):
                raise HTTPException(400, "The form has no file. Send one: curl -F files=@a.jpg")
            if len(uploads) > self.limits.queue:
                raise HTTPException(413, f"A request may have {self.limits.queue} files at most.")
            numbered = enumerate(uploads, start=1)
            return {f"File {n} ({file.filename})": await file.read() for n, file in numbered}

    async def _prepare(self, name: str, content: bytes) -> Any:
        prepare, most = self.batcher.predictor.prepare, int(self.limits.megapixels * 1e6)
        return _usable(
            await asyncio.wrap_future(self.decoders.submit(prepare, content, most)), name
        )


def _stored(message: Any, body: IO[bytes]) -> bool:
    """Whether more will come. `request.stream()` would hold a stalled upload's last chunk."""
    if message["type"] == "http.disconnect":
        raise ClientDisconnect
    body.write(message["body"])
    return message["more_body"]


async def _while_connected(request: Request, work: Awaitable[Any]) -> Any:
    """Cancelling `work` also withdraws its images from the decoders and from the model."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
    leaving.cancel()
    if working.cancel():
        raise HTTPException(408, "The client has left.")
    return working.result()


def _usable(outcome: Any, name: str) -> Any:
    if isinstance(outcome, TooLarge):
        raise HTTPException(413, printable(f"{name} is too large: {outcome}."))
    if isinstance(outcome, Exception):
        raise HTTPException(400, printable(f"{name} cannot be read: {outcome}"))
    return outcome
