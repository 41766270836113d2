import os
import uuid
from datetime import datetime, timedelta

import pytest

from tests.helpers import refused
from tests.lab.secure import Authority
from waypost import Status, msmq

PATH, LABEL = msmq.PROPID_Q_PATHNAME, msmq.PROPID_Q_LABEL


@pytest.fixture(autouse=True)
def _server(cluster, monkeypatch):
    monkeypatch.setenv("WAYPOST_SERVER", cluster.alpha.address)


def info_for(path, *create):
    info = msmq.Dispatch("MSMQ.MSMQQueueInfo")
    info.PathName = path
    info.Create(*create)
    return info


def send(queue, *transaction, **members):
    message = msmq.Dispatch("MSMQ.MSMQMessage")
    for name, value in members.items():
        setattr(message, name, value)
    message.Send(queue, *transaction)
    return message


def test_a_script_runs_with_coms_habits(path):
    win32com = msmq
    info = win32com.client.Dispatch("msmq.msmqqueueinfo")
    info.formatname, info.LABEL, info.Quota = f"direct=os:{path}", 7, "64"
    info.create(IsWorldReadable=True)
    assert (info.Label, info.quota, info.IsWorldReadable, info.IsTransactional) == ("7", 64, 1, 0)
    outbox, inbox = info.Open("2", "0"), info.open(Access=msmq.MQ_RECEIVE_ACCESS, ShareMode=0)
    bodies = ["tëxt", b"\xff", 42, 1.5, ""]
    for body in bodies:
        send(outbox, body=body, label="L", priority="5", Delivery=msmq.MQMSG_DELIVERY_RECOVERABLE)
    first = inbox.Peek(0, True, "1000")
    assert (first.Label, first.Priority, first.BodyLength) == ("L", 5, 5)
    assert first.DestinationQueueInfo.FormatName == info.FormatName
    assert [inbox.Receive(ReceiveTimeout=1000).Body for _ in bodies] == bodies
    assert inbox.Receive(msmq.MQ_NO_TRANSACTION, False, True, 10) is None
    with refused("ACCESS_DENIED"):
        outbox.Receive()
    inbox.Close()
    with refused("INVALID_HANDLE"):
        inbox.Peek()
    assert (inbox.IsOpen, outbox.IsOpen) == (0, 1)


def test_what_is_not_supported_says_so():
    message = msmq.Dispatch("MSMQ.MSMQMessage")
    for attempt in (
        lambda: message.SenderCertificate,
        lambda: setattr(message, "HashAlgorithm", 1),
        lambda: setattr(message, "PrivLevel", 1),
        lambda: setattr(message, "Body", {"a": "b"}),
        lambda: msmq.Dispatch("MSMQ.MSMQEvent"),
    ):
        with refused("UNSUPPORTED_OPERATION"):
            attempt()
    with refused("PROPERTY_NOTALLOWED"):
        message.Id = b""
    assert not hasattr(message, "Signature")


def test_ids_are_bytes_and_a_reply_correlates_with_its_request(cluster, path):
    requests, replies = info_for(path), info_for(path + "-replies")
    request = send(requests.Open(2, 0), Body="?", ResponseQueueInfo=replies)
    native_id = cluster.a.open(path).peek().id
    received = requests.Open(1, 0).Receive()
    back = received.ResponseQueueInfo.Open(2, 0)
    own = [request.Id, os.urandom(20), b"order 7".ljust(20), bytes(20)]
    for value in (received.Id, *own[1:]):
        send(back, CorrelationId=memoryview(value))
    assert cluster.a.open(replies.PathName).peek().correlation_id == native_id
    assert [replies.Open(1, 0).Receive().CorrelationId for _ in own] == own
    with refused("ILLEGAL_PROPERTY_SIZE"):
        send(back, CorrelationId=b"short")


def test_transactions_and_destinations(word):
    one, two = (info_for(f".\\{word}{n}", True) for n in (1, 2))
    destination = msmq.Dispatch("MSMQ.MSMQDestination")
    destination.FormatName = f"{one.FormatName},{two.FormatName}"
    with refused("TRANSACTION_USAGE"):
        send(destination)
    send(destination, msmq.MQ_SINGLE_MESSAGE, Body="both")
    dispenser, inbox = msmq.Dispatch("MSMQ.MSMQTransactionDispenser"), one.Open(1, 0)
    for end in ("Abort", "Commit"):
        transaction = dispenser.BeginTransaction()
        inbox.Receive(transaction).Send(two.Open(2, 0), transaction)
        getattr(transaction, end)()
    other = two.Open(1, 1)
    assert (inbox.Peek(ReceiveTimeout=0), other.Receive().Body, other.Peek().Body) == (
        None,
        "both",
        "both",
    )
    other.Purge()
    assert other.Peek(ReceiveTimeout=0) is None
    other.Close()


def test_cursors_and_lookup_ids(path):
    info = info_for(path)
    for body in "abcd":
        send(info.Open(2, 0), Body=body)
    queue = info.Open(1, 0)
    with refused("ILLEGAL_CURSOR_ACTION"):
        queue.PeekNext()
    steps = (
        queue.PeekCurrent,
        queue.PeekNext,
        queue.ReceiveCurrent,
        queue.PeekCurrent,
        queue.PeekNext,
    )
    assert [step().Body for step in steps] == list("abbcd")
    assert queue.PeekNext(ReceiveTimeout=10) is None
    last = queue.ReceiveLastByLookupId()
    with refused("MESSAGE_ALREADY_RECEIVED"):
        queue.PeekCurrent()
    assert queue.PeekPreviousByLookupId(last.LookupId).Body == "c"
    assert queue.PeekByLookupId(LookupId=last.LookupId) is None
    queue.Reset()
    assert queue.PeekCurrent(WantBody=False).BodyLength == 0


def test_a_query_is_reset_iterated_and_its_queues_created_again(word):
    info = info_for(f".\\{word}")
    info.Label, info.ServiceTypeGuid = word, (kind := f"{{{uuid.uuid4()}}}".upper())
    info.Update()
    yesterday = datetime.now() - timedelta(days=1)  # noqa: DTZ005
    found = msmq.Dispatch("MSMQ.MSMQQuery").LookupQueue(
        info.QueueGuid, kind, word, yesterday, RelCreateTime=str(msmq.REL_GE), MulticastAddress=""
    )
    for _ in range(2):
        found.Reset()
        queue = found.Next()
        assert (queue.PathName, queue.ServiceTypeGuid, found.Next()) == (
            f"alpha\\{word}",
            kind,
            None,
        )
    queue.Delete()
    queue.PathName = f"beta\\{word}"
    queue.Create()
    queue.Refresh()
    assert (queue.Label, queue.QueueGuid != info.QueueGuid) == (word, True)


def create(*properties, length=54, security=None, **more):
    return msmq.MQCreateQueue(security, properties, length, **more)


def test_mqcreatequeue_reports_the_buffer_and_warnings(cluster, word):
    for stem, needed in ((".\\", 44), (".\\private$\\", 54)):
        whole = create((PATH, stem + word), length=needed)
        short = create((PATH, f"{stem}{word}2"), length=10)
        assert (whole.status, whole.format_name_length) == (Status.MQ_OK, needed)
        assert whole.format_name == cluster.a.get_queue(stem + word).format_name
        assert short.status is Status.MQ_INFORMATION_FORMATNAME_BUFFER_TOO_SMALL
        assert short.format_name_length == needed
        assert short.format_name == cluster.a.get_queue(f"{stem}{word}2").format_name[:9]
    none = create((PATH, f".\\{word}3"), length=0, buffer=False)
    assert (none.status, none.format_name) == (Status.MQ_OK, None)
    warned = create((PATH, f".\\private$\\{word}3"), (msmq.PROPID_Q_BASEPRIORITY, 1), (PATH, "x"))
    assert [warned.status, *warned.property_statuses] == [
        Status.MQ_INFORMATION_PROPERTY,
        Status.MQ_OK,
        Status.MQ_INFORMATION_PROPERTY_IGNORED,
        Status.MQ_INFORMATION_DUPLICATE_PROPERTY,
    ]
    assert create((PATH, f".\\{word}")).status is Status.MQ_ERROR_QUEUE_EXISTS


@pytest.mark.parametrize(
    ("properties", "more", "expected"),
    [
        (
            [(PATH, ".\\q"), (LABEL, "x" * 125)],
            {},
            "ILLEGAL_PROPERTY_VALUE - ILLEGAL_PROPERTY_VALUE",
        ),
        ([(PATH, "q")], {}, "ILLEGAL_QUEUE_PATHNAME ILLEGAL_QUEUE_PATHNAME"),
        ([(PATH, ".\\q")], {"security": {"access": 1}}, "ILLEGAL_SECURITY_DESCRIPTOR -"),
        ([(LABEL, "x")], {}, "INSUFFICIENT_PROPERTIES -"),
        ([(PATH, "nobody\\q")], {}, "INVALID_OWNER -"),
        ([(PATH, ".\\q")], {"buffer": False}, "INVALID_PARAMETER -"),
        (
            [(PATH, ".\\q"), (msmq.PROPID_Q_CREATE_TIME, 1)],
            {},
            "PROPERTY_NOTALLOWED - PROPERTY_NOTALLOWED",
        ),
        ([(LABEL, 1), (PATH, ".\\q"), (9, 1)], {}, "PROPERTY ILLEGAL_PROPERTY_VT - ILLEGAL_PROPID"),
    ],
)
def test_mqcreatequeue_returns_each_refusal_with_a_status_for_each_property(
    properties, more, expected
):
    result = create(*properties, **more)
    statuses = [Status.MQ_OK if n == "-" else Status[f"MQ_ERROR_{n}"] for n in expected.split()]
    assert ([result.status, *result.property_statuses], result.format_name) == (statuses, None)


def test_mqcreatequeue_and_queries_when_the_cluster_says_no(lab, monkeypatch):
    authority = Authority(lab.folder / "certs")
    secure = authority.protect(lab.machine("secure", start=False), "waypost:machines")
    lab.start(secure)
    machine = lab.machine("m", lab.directory("ds"))
    monkeypatch.setenv("WAYPOST_SERVER", machine.address)
    machine.client.admin.set_read_only(True)
    assert create((PATH, ".\\q")).status is Status.MQ_ERROR_WRITE_NOT_ALLOWED
    machine.client.admin.offline()
    assert create((PATH, ".\\q")).status is Status.MQ_ERROR_NO_DS
    assert create((PATH, ".\\private$\\q")).format_name == "DIRECT=OS:m\\private$\\q"
    found = msmq.Dispatch("MSMQ.MSMQQuery").LookupQueue(Label="x")
    with refused("NO_DS"):
        found.Reset()
    machine.client.admin.online()
    assert found.Next() is None
    machine.kill()
    assert create((PATH, ".\\q")).status is Status.MQ_ERROR_SERVICE_NOT_AVAILABLE
    monkeypatch.setenv("WAYPOST_SERVER", secure.address)
    monkeypatch.setenv("WAYPOST_CA", str(authority.files(None)["ca"]))
    assert create((PATH, ".\\private$\\q")).status is Status.MQ_ERROR_ACCESS_DENIED


def test_a_dropped_transaction_is_aborted(path):
    info, make = info_for(path), msmq.gencache.EnsureDispatch
    send(info.Open(2, 0), AppSpecific=-1)
    queue = info.Open(1, 0)
    queue.Receive(make("MSMQ.MSMQTransactionDispenser").BeginTransaction())
    assert queue.Receive(ReceiveTimeout=30_000).AppSpecific == -1


def test_an_exclusive_purge_receives_nothing(cluster, path):
    cluster.a.create_queue(path, journal=True)
    for delay in (0, 3600):
        cluster.a.send(path, "unwanted", delay=delay)
    (info := msmq.Dispatch("MSMQ.MSMQQueueInfo")).PathName = path
    (queue := info.Open(1, 1)).Purge()
    queue.Close()
    assert [cluster.a.open(each).depth() for each in (path, f"{path};JOURNAL")] == [0, 0]


def test_an_update_leaves_what_com_cannot_see(cluster, path):
    cluster.a.create_queue(path, ack_timeout=7, retry_delay=8)
    cluster.a.create_queue(other := path + "2", ack_timeout=9)
    (info := msmq.Dispatch("MSMQ.MSMQQueueInfo")).PathName = path
    info.Refresh()
    info.PathName = other
    info.Update()
    found = cluster.a.get_queue(other)
    assert (found.ack_timeout, found.retry_delay) == (9, None)
