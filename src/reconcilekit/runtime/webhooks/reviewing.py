"""Calls a webhook's methods, so that whatever they do costs only that one review."""

import asyncio
import traceback
from collections.abc import Awaitable, Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import msgspec

from reconcilekit.api.errors import Forbidden, NotFound, Unauthorized, Unreachable
from reconcilekit.model.errors import DecodeError, text_of
from reconcilekit.model.patch import is_same, rebased
from reconcilekit.model.versions import ConversionError
from reconcilekit.runtime.webhooks.base import Admission, Denied
from reconcilekit.runtime.webhooks.declaration import WebhookDeclaration
from reconcilekit.runtime.webhooks.patches import edited, json_patch
from reconcilekit.runtime.webhooks.review import Result, Review

Step = Callable[[WebhookDeclaration, Review], Awaitable[None]]

# The text of any other error may quote the object, or a Secret that the handler has read.
_QUOTE_NO_VALUES = (DecodeError, Forbidden, NotFound, Unauthorized, Unreachable)
_TEXT_LEFT_OUT = (
    ". Its text is left out, since it may quote a Secret. "
    "To see it, catch the exception and log it with `request.log`."
)
_NOT_THE_USERS = ("reconcilekit", "asyncio", "anyio", "aiohttp")
_MOST_FRAMES = 20


async def mutate(declaration: WebhookDeclaration, review: Review) -> None:
    if review.request.operation not in declaration.mutate_operations:
        return
    codec, body, mark = declaration.codec, bytes(review.request.object), declaration.unmutated_mark
    try:
        seen = review.converted(body)
        obj = codec.decode(seen)
    except (DecodeError, ConversionError) as error:
        # The server's own validation comes next, and says it better. Ours refuses what it lets by.
        sent = msgspec.json.decode(body)
        review.patch = _patch(sent, _with_annotation(sent, mark, str(error)))
        return
    before = codec.encode(obj)
    await _call(declaration.webhook.mutate, obj, review)
    after, is_marked = codec.encode(obj), mark.encode() in body
    if is_marked or not is_same(before, after):
        sent = msgspec.json.decode(body)
        own = sent if seen is body else msgspec.json.decode(seen)
        result = edited(codec, before, after, own)
        if review.versions and own is not sent:
            # Only the change goes back, so that the server still finds what was invalid as sent.
            convert, version = review.versions.convert, review.request.api_version
            try:
                result = rebased(convert(own, version), convert(result, version), sent)
            except ConversionError as error:
                raise Denied(str(error)) from None
        review.patch = _patch(sent, _with_annotation(result, mark) if is_marked else result)


async def validate(declaration: WebhookDeclaration, review: Review) -> None:
    if review.request.operation not in declaration.validate_operations:
        return
    if review.request.operation == "DELETE":
        obj = review.old()
    else:
        body, mark = bytes(review.request.object), declaration.unmutated_mark
        try:
            obj = declaration.codec.decode(review.converted(body))
        except (DecodeError, ConversionError) as error:
            raise Denied(str(error)) from None
        # A later mutator has made it fit.
        if mark.encode() in body and (why := _annotations(msgspec.json.decode(body)).get(mark)):
            raise Denied(why)
    await _call(declaration.webhook.validate, obj, review)


async def _call(method: Callable[..., Awaitable[object]], obj: object, review: Review) -> None:
    # To ignore a `return False` would admit what was meant to be refused.
    if await method(obj, Admission(review)) is not None:
        raise DecodeError(
            "A webhook's method must return None. Edit the object in place, or raise rk.Denied."
        )


def _patch(sent: dict[str, Any], result: dict[str, Any]) -> bytes:
    operations = list(json_patch(sent, result))
    return msgspec.json.encode(operations) if operations else b""


def _annotations(document: dict[str, Any]) -> dict[str, str]:
    return (document.get("metadata") or {}).get("annotations") or {}


def _with_annotation(document: dict[str, Any], name: str, value: str = "") -> dict[str, Any]:
    """Without a value, it is removed."""
    annotations = {**_annotations(document), name: value}
    if not value:
        del annotations[name]
    return {
        **document,
        "metadata": {**(document.get("metadata") or {}), "annotations": annotations},
    }


class Reviewer:
    """Runs each review in a task of its own, which it can give up on."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    async def answer(
        self, step: Step, declaration: WebhookDeclaration, review: Review, seconds: float
    ) -> tuple[Result, bytes]:
        """Returns within `seconds`, even if the handler ignores its cancellation."""
        loop = asyncio.get_running_loop()
        outcome: asyncio.Future[BaseException | None] = loop.create_future()
        late = TimeoutError()

        def end(error: BaseException | None) -> None:
            if not outcome.done():
                outcome.set_result(error)

        async def run() -> None:
            try:
                await step(declaration, review)
            except KeyboardInterrupt:
                raise
            except BaseException as error:
                end(error)
            else:
                end(None)

        task, timer = loop.create_task(run()), loop.call_later(seconds, end, late)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        try:
            raised = await outcome
        finally:
            timer.cancel()
            task.cancel()
        errors = list(_leaves(raised)) if raised else []
        review.denials += [(one.field, text_of(one)) for one in errors if isinstance(one, Denied)]
        error = next((one for one in errors if not isinstance(one, Denied)), None)
        if error is None:
            return "denied" if review.denials else "allowed", review.verdict()
        if error is late:
            problem = f"took more than {seconds:g} s"
            where = _places(_awaited_by(task.get_coro()))
            review.log.error(f"`{step.__name__}` {problem}, and was cancelled", at=where)
        else:
            problem = f"raised {type(error).__name__}"
            text = f": {text_of(error)}" if isinstance(error, _QUOTE_NO_VALUES) else _TEXT_LEFT_OUT
            where = _places(traceback.walk_tb(error.__traceback__))
            review.log.error(
                f"`{step.__name__}` failed", error=type(error).__name__ + text, at=where
            )
        message = f"Its `{step.__name__}` {problem}. See the operator's log."
        reply = review.failure(message, is_ignored=declaration.failure_policy == "Ignore")
        return "timeout" if error is late else "error", reply


def _leaves(error: BaseException) -> Iterator[BaseException]:
    """A task group wraps what its tasks raise, and a denial among them must still count."""
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            yield from _leaves(inner)
    else:
        yield error


def _awaited_by(coroutine: Any) -> Iterator[tuple[FrameType, int]]:
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame, frame.f_lineno
        coroutine = coroutine.cr_await


def _places(frames: Iterable[tuple[FrameType, int]]) -> list[str]:
    return [
        f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}"
        for frame, line in frames
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _NOT_THE_USERS
    ][-_MOST_FRAMES:]
