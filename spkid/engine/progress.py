"""Progress reports: a bar on a terminal, and otherwise log lines."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator

log = logging.getLogger(__name__)

LOG_INTERVAL_SECONDS = 10
BAR_FORMAT = "{desc} {percentage:3.0f}% |{bar}| {elapsed}<{remaining}"


def track_progress[T](items: Iterable[T], item_count: int, label: str) -> Iterator[T]:
    """Yield `items`, and report the percentage of `item_count` that is done after `label`."""
    if sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
        from tqdm import tqdm

        yield from tqdm(items, label, item_count, leave=False, delay=0.3, bar_format=BAR_FORMAT)
        return
    last_log_time = time.monotonic()
    for done_count, item in enumerate(items, 1):
        yield item
        if done_count < item_count and time.monotonic() - last_log_time > LOG_INTERVAL_SECONDS:
            log.info("%s %d%%", label, 100 * done_count // item_count)
            last_log_time = time.monotonic()
