import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from spkid.models.neural.batch_queue import BatchQueue


def test_process_combines_waiting_requests():
    batches = []
    first_batch_started = threading.Event()

    def negate_items(items):
        first_batch_started.set()
        while not batches and len(queue._requests) < 2:
            threading.Event().wait(0.001)
        batches.append(sorted(items))
        return [-item for item in items]

    queue = BatchQueue(negate_items)
    with ThreadPoolExecutor(3) as executor:
        first = executor.submit(queue.process_items, [1])
        first_batch_started.wait(20)
        others = list(executor.map(queue.process_items, [[2, 3], [4]]))
    assert [first.result(), *others] == [[-1], [-2, -3], [-4]]
    assert batches == [[1], [2, 3, 4]]


def test_process_works_after_error():
    queue = BatchQueue(lambda items: [1 / item for item in items])
    with pytest.raises(ZeroDivisionError):
        queue.process_items([0])
    assert queue.process_items([2]) == [0.5]
