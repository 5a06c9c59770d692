"""The `spkid` command. Each subcommand imports what it needs when it runs, so that start-up is fast."""

import os

import click

from spkid import __version__
from spkid.cli.command_group import LOG_LEVEL_KEY, LOG_LEVEL_OPTIONS, LazyCommandGroup

GC_THRESHOLD = 50_000


@click.group(
    cls=LazyCommandGroup,
    params=list(LOG_LEVEL_OPTIONS),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(__version__)
@click.pass_context
def main(ctx: click.Context) -> None:
    """Speaker recognition experiments, from audio to TIC, EER and DET curves.

    \b
    Example:
      spkid run gmm-svm --corpus recordings/ --exp exp/first
    """
    import atexit
    import gc
    import logging
    import signal

    from spkid.allocator import retain_freed_memory

    retain_freed_memory()
    # spkid runs its own threads, and raises this limit for a job that runs alone.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Importing the scientific libraries, and exiting, trigger many useless garbage collections.
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(gc.freeze)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    logger = logging.getLogger("spkid")
    logger.handlers = [logging.StreamHandler()]
    logger.setLevel(ctx.meta.get(LOG_LEVEL_KEY, "INFO"))
