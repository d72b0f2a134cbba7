"""The HTTP interface of `onward serve`. A request gives only bytes: never a path, nor a URL."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import Annotated, Any

from fastapi import FastAPI, HTTPException, Query, Request
from pydantic import BaseModel
from starlette.requests import ClientDisconnect

from onward.engine.hardware.cores import available_cores
from onward.engine.text import printable
from onward.inference.batcher import Batcher, Limits
from onward.inference.predictor import TooLarge

BYTES = {"type": "string", "format": "binary"}
FORM = {"type": "object", "properties": {"files": {"type": "array", "items": BYTES}}}
BODIES = {"multipart/form-data": {"schema": FORM}, "application/octet-stream": {"schema": BYTES}}
REFUSALS = {
    400: "A file cannot be read, or the request has none.",
    408: "The body took longer than limits.upload_seconds.",
    413: "The request is past limits.body_mb, limits.megapixels or limits.queue.",
    503: "The queue is full. Try again.",
}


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


def application(batcher: Batcher, limits: Limits, top_k: int, model: str) -> FastAPI:
    about = ", ".join(f"limits.{key}={value:g}" for key, value in limits.to_dict().items())
    app = FastAPI(title="Onward", description=f"Serving with {about}.", redoc_url=None)
    service = _Service(batcher, limits)

    @app.get("/health")
    async def health() -> dict[str, Any]:
        return {
            "status": "ok",
            "model": printable(model),
            "classes": batcher.predictor.classes,
            "limits": limits.to_dict(),
            "queued": service.queued,
            "scored": batcher.scored,
            "batches": batcher.batches,
        }

    @app.post(
        "/predict",
        response_model_exclude_none=True,
        responses={status: {"description": why} for status, why in REFUSALS.items()},
        openapi_extra={"requestBody": {"required": True, "content": BODIES}},
    )
    async def predict(request: Request, top_k: Annotated[int, Query(ge=1)] = top_k) -> Answers:
        """Send one file as the body, or several as a multipart form."""
        return Answers(predictions=await service.answer(request, top_k))

    return app


class _Service:
    """It runs on the event loop alone, so its count needs no lock."""

    def __init__(self, batcher: Batcher, limits: Limits) -> None:
        self.batcher, self.limits, self.queued = batcher, limits, 0
        self.decoders = ThreadPoolExecutor(max(2, available_cores()), "decode")

    async def answer(self, request: Request, top_k: int) -> list[Answer]:
        with ExitStack() as held:
            held.enter_context(self._places(1))  # before reading, which is what bounds the memory
            files = await self._receive(request)
            held.enter_context(self._places(len(files) - 1))
            items = [await self._prepare(name, content) for name, content in files]
            try:
                futures = map(asyncio.wrap_future, self.batcher.submit(items, top_k))
                outcomes = await asyncio.gather(*futures)
            except Exception as error:
                raise HTTPException(500, "The model failed. The server's log says why.") from error
        pairs = zip(files, outcomes, strict=True)
        return [Answer(**asdict(_usable(outcome, name))) for (name, _), outcome in pairs]

    @contextmanager
    def _places(self, count: int) -> Iterator[None]:
        if self.queued + count > self.limits.queue:
            why = f"The queue is full: limits.queue={self.limits.queue}. Try again."
            raise HTTPException(503, why, {"Retry-After": "1"})
        self.queued += count
        try:
            yield
        finally:
            self.queued -= count

    async def _receive(self, request: Request) -> list[tuple[str, bytes]]:
        try:
            async with asyncio.timeout(self.limits.upload_seconds):
                return await self._files(self._bounded(request))
        except (TimeoutError, ClientDisconnect):
            why = f"The body was not whole after {self.limits.upload_seconds:g} s."
            raise HTTPException(408, why, {"Connection": "close"}) from None

    def _bounded(self, request: Request) -> Request:
        """A chunked body does not say its length beforehand."""
        most, received = self.limits.body_mb * 1e6, 0
        too_large = HTTPException(413, f"The body is over the limit of {most / 1e6:g} MB.")
        if int(request.headers.get("content-length", 0)) > most:
            raise too_large

        async def receive() -> Any:
            nonlocal received
            message = await request.receive()
            if (received := received + len(message.get("body", b""))) > most:
                raise too_large
            return message

        return Request(request.scope, receive)

    async def _files(self, request: Request) -> list[tuple[str, bytes]]:
        if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
            return [("The body", await request.body())]
        async with request.form(max_files=max(1000, self.limits.queue)) as form:
            parts = [part for _, part in form.multi_items()]
            uploads = [part for part in parts if not isinstance(part, str)]
            if not parts or len(uploads) < len(parts):
                raise HTTPException(400, "Send only files, as with: curl -F files=@photo.jpg")
            if len(parts) > self.limits.queue:
                raise HTTPException(413, f"A request may have {self.limits.queue} files at most.")
            numbered = enumerate(uploads, start=1)
            return [(f"File {n} ({file.filename})", await file.read()) for n, file in numbered]

    async def _prepare(self, name: str, content: bytes) -> Any:
        prepare, most = self.batcher.predictor.prepare, int(self.limits.megapixels * 1e6)
        return _usable(
            await asyncio.wrap_future(self.decoders.submit(prepare, content, most)), name
        )


def _usable(outcome: Any, name: str) -> Any:
    if isinstance(outcome, TooLarge):
        raise HTTPException(413, printable(f"{name} is too large: {outcome}."))
    if isinstance(outcome, Exception):
        raise HTTPException(400, printable(f"{name} cannot be read: {outcome}"))
    return outcome
