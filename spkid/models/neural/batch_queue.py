"""A queue that combines the requests of several threads, so that a GPU gets large batches."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from itertools import islice


class BatchQueue[T, R]:
    """Calls `function`, which returns one result for each item, on all the items that are waiting.

    It has no thread of its own: one caller at a time does the work of all.
    """

    def __init__(self, function: Callable[[list[T]], Iterable[R]]) -> None:
        self._function = function
        self._requests: deque[tuple[Sequence[T], Future[list[R]]]] = deque()
        self._is_running = False
        self._finished = threading.Condition()

    def process_items(self, items: Sequence[T]) -> list[R]:
        """Return the result for each of `items`. An exception is raised in every caller of its batch."""
        future: Future[list[R]] = Future()
        with self._finished:
            self._requests.append((items, future))
            self._finished.wait_for(lambda: future.done() or not self._is_running)
            if future.done():
                return future.result()
            requests = list(self._requests)
            self._requests.clear()
            self._is_running = True
        try:
            results = iter(self._function([item for request_items, _ in requests for item in request_items]))
            for request_items, request_future in requests:
                request_future.set_result(list(islice(results, len(request_items))))
        except BaseException as error:
            for _, request_future in requests:
                if not request_future.done():
                    request_future.set_exception(error)
        finally:
            with self._finished:
                self._is_running = False
                self._finished.notify_all()
        return future.result()
