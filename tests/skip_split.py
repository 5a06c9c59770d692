"""A pytest plug-in that splits the suite between two runs: the second runs what the first skipped."""

from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--write-skipped", help="Write the IDs of the skipped tests to this file.")
    parser.addoption("--run-skipped", help="Run only the tests in this file; a skip is an error.")
    parser.addoption("--allow-skip", action="append", default=[], help="Text of a skip reason to accept.")


def pytest_collection_modifyitems(config, items):
    if not (path := config.getoption("run_skipped")):
        return
    # A module that was skipped as a whole is listed by its path.
    skipped_ids = set(Path(path).read_text("utf-8").splitlines())
    selected = []
    deselected = []
    collected_ids = set()
    for item in items:
        item_ids = {item.nodeid, item.nodeid.partition("::")[0]}
        (selected if item_ids & skipped_ids else deselected).append(item)
        collected_ids |= item_ids
    if missing_ids := skipped_ids - collected_ids:
        raise pytest.UsageError(f"{path} lists tests that were not collected: {sorted(missing_ids)}")
    config.hook.pytest_deselected(items=deselected)
    items[:] = selected


def pytest_sessionfinish(session):
    config = session.config
    if hasattr(config, "workerinput"):  # xdist's controller has the reports of all the workers.
        return
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    reasons = {report.nodeid: report.longrepr[2] for report in reporter.stats.get("skipped", [])}
    if path := config.getoption("write_skipped"):
        Path(path).write_text("".join(f"{node_id}\n" for node_id in reasons), "utf-8")
    if config.getoption("run_skipped"):
        for node_id, reason in reasons.items():
            if not any(text in reason for text in config.getoption("allow_skip")):
                reporter.write_line(f"\nERROR: {node_id} was skipped in both runs. {reason}", red=True)
                session.exitstatus = pytest.ExitCode.TESTS_FAILED
