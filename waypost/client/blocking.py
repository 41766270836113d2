"""The blocking client: thin wrappers that run the asyncio client on a background thread."""

import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial, wraps
from types import CodeType
from typing import Any, Generic, Self, TypeVar, Unpack

from waypost.client import admin, client, consumer, lookup, queue, tracing, transaction
from waypost.client.connection import DEFAULT_TIMEOUT, AuthOptions
from waypost.client.direct import Direct
from waypost.client.loop_thread import LoopThread, blocking
from waypost.client.message import Body, Message, outbound
from waypost.client.reading import Read
from waypost.model import values
from waypost.model.messages import SINGLE, MessageOptions, Seek, Selector
from waypost.model.query import Criteria, QueueEvent
from waypost.model.queues import QueueInfo

T = TypeVar("T")


class _Wrapper(Generic[T]):
    """A blocking wrapper around one object of the asyncio client."""

    def __init__(self, inner: T, owner: "Client") -> None:
        self._inner = inner
        self._loop_thread = owner._loop_thread
        self._owner = owner
        """Keeps the client open for as long as this is in use."""


class Lookup(_Wrapper[lookup.Lookup]):
    __doc__ = lookup.Lookup.__doc__

    def __iter__(self) -> Iterator[QueueInfo]:
        for page in self._loop_thread.iterate(self._inner._pages()):
            yield from page


class Consumer(_Wrapper[consumer.Consumer]):
    __doc__ = consumer.Consumer.__doc__

    def stop(self) -> None:
        """Ends the loop after the current message. Safe in signal handlers and other threads."""
        self._inner.stop()

    @wraps(consumer.Consumer.close)
    def close(self, failed: bool = False) -> None:
        # Any other caller may be a signal handler, which can come in the middle of a message.
        by_loop = self._inner._iterator == (threading.current_thread(), _callers_code())
        by_loop = by_loop and not sys.exception()
        self._loop_thread.run(lambda: self._inner._close(failed, by_loop), cancel=False)

    def __enter__(self) -> Self:
        self._inner._entered = True
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._loop_thread.clean_up(lambda: self._inner._end(failed=kind is not None), wait=True)
        self._inner._leave_span()

    def __iter__(self) -> Iterator[Message]:
        self._inner._iterator = threading.current_thread(), _callers_code()
        try:
            while (message := self._next()) is not None:
                yield message
        except GeneratorExit:
            raise
        except BaseException:
            self._inner._take_back_current()
            raise
        finally:
            self._loop_thread.clean_up(self._inner._abandoned, wait=not self._inner._entered)
            if not self._inner._entered:
                self._inner._leave_span()

    def __next__(self) -> Message:
        self._inner._iterator = threading.current_thread(), _callers_code()
        if (message := self._next()) is None:
            raise StopIteration
        return message

    def _next(self) -> Message | None:
        try:
            while (message := self._inner._step()) is None:
                self._loop_thread.raise_postponed()
                if not self._loop_thread.run(self._inner._refill):
                    break
        except BaseException:
            self._inner._take_back_current()
            raise
        return message


def _callers_code() -> CodeType | None:
    """The function that called the caller of this one. As a program exits there may be none."""
    frame = sys._getframe(1).f_back
    return frame.f_code if frame else None


class Transaction(_Wrapper[transaction.Transaction], transaction.Enlistable):
    __doc__ = transaction.Transaction.__doc__

    commit = blocking(transaction.Transaction.commit)
    abort = blocking(transaction.Transaction.abort)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._loop_thread.run(lambda: self._inner.__aexit__(kind))

    def __del__(self) -> None:
        """Aborts a transaction that is garbage-collected, which requeues what it received."""
        if not (inner := self._inner)._over:
            self._loop_thread.clean_up(lambda: inner.__aexit__(GeneratorExit), wait=False)


class Queue(_Wrapper[queue.Queue]):
    __doc__ = queue.Queue.__doc__

    peek = blocking(queue.Queue.peek, LoopThread.take)
    depth = blocking(queue.Queue.depth)
    _purge = blocking(queue.Queue._purge)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @wraps(queue.Queue.close)
    def close(self) -> None:
        self._loop_thread.clean_up(self._inner.close, wait=True)
        self._loop_thread.raise_postponed()

    def send(
        self,
        body: Message | Body = b"",
        *,
        transaction: queue.InTransaction = None,
        idempotency_key: str | None = None,
        **options: Unpack[MessageOptions],
    ) -> str:
        """Sends a body or a `Message`, and gives its id once it is on this machine's disk.

        For a day, a repeat with the same `idempotency_key` sends nothing and gives the same id.
        """
        inner, id = self._inner, None
        with tracing.sending(inner._given_name) as span:
            message = span.traced(outbound)(body, options)
            if not inner._enlisted(transaction) and idempotency_key is None:
                id = self._owner._direct.send(inner.format_name, message, transaction is SINGLE)
            send = partial(inner._send, message, transaction, idempotency_key)
            span.sent(id := id or self._loop_thread.run(send))
            return id

    def receive(
        self,
        timeout: values.Duration | None = None,
        *,
        lookup_id: int | None = None,
        seek: Seek | str | None = None,
        correlation_id: str | None = None,
        id: str | None = None,
        transaction: queue.InTransaction = None,
    ) -> Message:
        """Takes one message, waiting for ever unless told otherwise.

        Outside a transaction it is acknowledged before this returns.
        """
        self._loop_thread.raise_postponed()
        read = self._inner._read(timeout, 1, Selector.of(lookup_id, seek, correlation_id, id))
        return self._receive(read, transaction)[0]

    def receive_many(
        self,
        count: int,
        timeout: values.Duration | None = None,
        *,
        transaction: queue.InTransaction = None,
    ) -> list[Message]:
        """Like `receive`, but also takes what else is ready, up to `count` and one batch in all."""
        self._loop_thread.raise_postponed()
        return self._receive(self._inner._read_many(count, timeout), transaction)

    def _receive(self, read: Read, transaction: queue.InTransaction) -> list[Message]:
        """Once there are messages, nothing may be called, or an interrupt could drop them."""
        if not self._inner._enlisted(transaction) and (taken := self._owner._direct.receive(read)):
            return taken
        return self._loop_thread.take(partial(self._inner._receive, read, transaction))

    def _read_as(self, convert: Callable[[Message], T], takes: bool, how: dict[str, Any]) -> T:
        """Receives or peeks, and converts the message where no interrupt can drop it."""

        async def read() -> T:
            return convert(await (self._inner.receive if takes else self._inner.peek)(**how))

        return self._loop_thread.take(read)

    def _size(self) -> int:
        return self._loop_thread.run(self._inner._count).size

    def _depth_with_subqueues(self) -> int:
        count = self._loop_thread.run(self._inner._count)
        return count.depth + count.subqueue_depth

    @property
    def format_name(self) -> str:
        return self._inner.format_name

    def send_many(
        self, messages: Iterable[Message | Body], *, transaction: queue.InTransaction = None
    ) -> int:
        """Sends in order, and gives the count. An error's `accepted` says how many got through."""
        with tracing.sending(self._inner._given_name) as span:
            span.sent(count := self._send_many(messages, transaction, span.traced(outbound)))
            return count

    def _send_many(
        self,
        messages: Iterable[Message | Body],
        transaction: queue.InTransaction,
        outbound: queue.Pack,
    ) -> int:
        run = self._loop_thread.run
        if self._inner._enlisted(transaction):
            return run(
                partial(self._inner._send_all, queue.gather(messages, outbound), transaction)
            )
        pipeline = run(partial(self._inner._pipeline, messages, transaction))
        try:
            for each in messages:
                if pipeline.put(outbound(each)) and not run(pipeline.wait_for_room):
                    break
            run(pipeline.drain)
        except BaseException as error:
            run(partial(pipeline.finish, error))
            raise
        return run(pipeline.finish)

    def browse(self) -> Iterator[Message]:
        """Iterates from head to tail, removing nothing. It skips locked and delayed messages."""
        for page in self._loop_thread.iterate(self._inner._pages()):
            yield from page

    def consume(
        self,
        timeout: values.Duration | None = None,
        *,
        lookup_id: int | None = None,
        seek: Seek | str | None = None,
        correlation_id: str | None = None,
        id: str | None = None,
    ) -> Consumer:
        """Iterates at full speed, at least once, until the queue has been idle for `timeout`."""
        start = partial(self._inner.consume, lookup_id=lookup_id, seek=seek, id=id)
        inner = self._loop_thread.run(lambda: start(timeout, correlation_id=correlation_id))
        return Consumer(inner, self._owner)


class Admin(_Wrapper[admin.Admin]):
    """Running a machine and its directory."""

    status = blocking(admin.Admin.status)
    offline = blocking(admin.Admin.offline)
    online = blocking(admin.Admin.online)
    invite_machine = blocking(admin.Admin.invite_machine)
    revoke_certificates = blocking(admin.Admin.revoke_certificates)
    revocations = blocking(admin.Admin.revocations)
    outgoing = blocking(admin.Admin.outgoing)
    pause_outgoing = blocking(admin.Admin.pause_outgoing)
    resume_outgoing = blocking(admin.Admin.resume_outgoing)
    purge_outgoing = blocking(admin.Admin.purge_outgoing)
    resend_missing = blocking(admin.Admin.resend_missing)
    forget_missing = blocking(admin.Admin.forget_missing)
    backup = blocking(admin.Admin.backup)
    compact = blocking(admin.Admin.compact)
    machines = blocking(admin.Admin.machines)
    add_foreign_machine = blocking(admin.Admin.add_foreign_machine)
    remove_machine = blocking(admin.Admin.remove_machine)
    set_machine_security = blocking(admin.Admin.set_machine_security)
    directory_servers = blocking(admin.Admin.directory_servers)
    remove_directory_server = blocking(admin.Admin.remove_directory_server)
    set_replication = blocking(admin.Admin.set_replication)
    set_read_only = blocking(admin.Admin.set_read_only)
    distribution_lists = blocking(admin.Admin.distribution_lists)
    create_distribution_list = blocking(admin.Admin.create_distribution_list)
    update_distribution_list = blocking(admin.Admin.update_distribution_list)
    delete_distribution_list = blocking(admin.Admin.delete_distribution_list)


async def _close(inner: client.Client, direct: Direct) -> None:
    await inner.close()
    direct.close()


class Client:
    """A connection to one queue manager, which threads may share.

    `address` defaults to `$WAYPOST_SERVER`, then to 127.0.0.1:7801. While the queue manager is
    down, a call keeps trying for `timeout`, and then raises `ServiceUnavailable`. `ca`, `cert` and
    `key`, or `token_file`, say who is calling. An administrator may act `as_user`.
    """

    create_queue = blocking(client.Client.create_queue)
    get_queue = blocking(client.Client.get_queue)
    get_security = blocking(client.Client.get_security)
    update_queue = blocking(client.Client.update_queue)
    delete_queue = blocking(client.Client.delete_queue)
    purge_queue = blocking(client.Client.purge_queue)
    list_queues = blocking(client.Client.list_queues)
    send = blocking(client.Client.send)
    move = blocking(client.Client.move)
    retry = blocking(client.Client.retry)
    explain = blocking(client.Client.explain)
    _get_security = blocking(client.Client._get_security)
    _try_sending = blocking(client.Client._try_sending)
    _inspect = blocking(client.Client._inspect)
    _scan = blocking(client.Client._scan)
    _mend = blocking(client.Client._mend)

    def __init__(
        self,
        address: str | None = None,
        *,
        timeout: values.Duration = DEFAULT_TIMEOUT,
        **auth: Unpack[AuthOptions],
    ) -> None:
        self._inner = client.Client(address, timeout=timeout, **auth)
        self._loop_thread = LoopThread.shared()
        self.address = self._inner.address
        self._direct = Direct(self._inner._sessions, self._loop_thread)
        close = partial(_close, self._inner, self._direct)
        self._finalizer = weakref.finalize(self, self._loop_thread.clean_up, close, True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def admin(self) -> Admin:
        """Modes, outgoing queues, backups, machines, lists and replication."""
        return Admin(self._inner.admin, self)

    def close(self) -> None:
        """Lets sends finish, ends waiting receives, and puts back what is still locked."""
        self._direct.wait_for_other_threads()
        self._finalizer()
        self._loop_thread.raise_postponed()

    def _check_reachable(self, timeout: float) -> None:
        self._loop_thread.run(lambda: self._inner._connection.check_reachable(timeout))

    def lookup(self, **criteria: Unpack[Criteria]) -> Lookup:
        """Finds public queues. The result is lazy, and raises only when it is iterated."""
        return Lookup(self._loop_thread.run(lambda: self._inner.lookup(**criteria)), self)

    def watch(
        self, *, timeout: values.Duration | None = None, **criteria: Unpack[Criteria]
    ) -> Iterator[QueueEvent]:
        """Gives the queues that match as `added`, then each change, until idle for `timeout`."""
        yield from self._loop_thread.iterate(self._inner.watch(timeout=timeout, **criteria))

    def open(self, name: str, *, exclusive: bool = False) -> Queue:
        """Opens a queue by any name. `exclusive` keeps all other receivers out."""
        opened = Queue(
            self._loop_thread.run(lambda: self._inner.open(name, exclusive=exclusive)), self
        )
        if exclusive:
            weakref.finalize(opened, self._loop_thread.clean_up, opened._inner.close, True)
        return opened

    def transaction(self) -> Transaction:
        """A transaction, which receives from this machine's queues and sends anywhere."""
        return Transaction(self._inner.transaction(), self)
