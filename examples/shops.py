"""Shops send orders to a head office, which they find by label, and get one answer to each.

    python shops.py office
    python shops.py shop 10

Run each against its own machine, named in WAYPOST_SERVER. WAYPOST_CA, WAYPOST_CERT and WAYPOST_KEY
turn TLS on. Links may fail at any time, once a shop has found the office.
"""

import logging
import sys

from waypost import SINGLE, Client, MQError, Queue, QueueNotFound, ServiceUnavailable

LABEL, PATH = "Head office orders", "./shop-orders"
# An order that fails waits behind the others, for 5 s and then for longer. After about a day it
# moves to ;poison, where `waypost status` shows it. One that hangs is taken back after a minute.
PATIENCE = {"retry_delay": 5, "max_attempts": 150, "ack_timeout": 60}


def office(client: Client) -> None:
    try:
        # Once the queue is as it should be, this starts with no directory.
        if not client.get_queue(PATH).retry_delay:
            client.update_queue(PATH, **PATIENCE)
    except QueueNotFound:
        client.create_queue(PATH, label=LABEL, transactional=True, exist_ok=True, **PATIENCE)
    orders = client.open(PATH)
    while True:
        answer_one(client, orders)


def answer_one(client: Client, orders: Queue) -> None:
    order = None
    try:
        # The order is taken and its answer is sent together, or neither is.
        with client.transaction() as tx:
            order = orders.receive(transaction=tx)
            if not order.response_queue:
                return order.reject()
            answer = f"{order.text} for {order.sender}: accepted"
            client.send(order.response_queue, answer, correlation_id=order.id, transaction=tx)
    except (MQError, UnicodeDecodeError) as error:
        # Such as when its shop has been retired. The order is back in its queue.
        if not order and not isinstance(error, ServiceUnavailable):
            raise
        logging.warning("%s is not answered yet. %s", order.id if order else "An order", error)
    return None


def shop(client: Client, count: int) -> None:
    info = client.create_queue("./private$/shop-answers", transactional=True, exist_ok=True)
    answers = client.open(info.path)
    # The machine remembers the label for this user, so from now on this works offline too.
    orders = client.open(f"Label:{LABEL}")
    asked = [
        orders.send(f"{number} loaves", response_queue=info.path, transaction=SINGLE)
        for number in range(1, count + 1)
    ]
    # An answer is removed only once it has been printed. An earlier run's answers come first.
    waiting = set(asked)
    with answers.consume() as arriving:
        for answer in arriving if waiting else ():
            print(answer.text, flush=True)
            waiting.discard(answer.correlation_id)
            if not waiting:
                break


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    with Client(timeout=60) as client:
        if sys.argv[1] == "office":
            office(client)
        else:
            shop(client, int(sys.argv[2]))
