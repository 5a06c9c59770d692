"""The phone adaptation experiment: its graph of archives, and its result files."""

from functools import partial
from pathlib import Path
from typing import Any, Self

import msgspec
import yaml

from spkid.arrays import Array, Arrays, group_rows
from spkid.config.load import load_config
from spkid.config.sections import get_sections
from spkid.core.data import Data
from spkid.core.settings import Config, GeneralSettings
from spkid.engine.node import MapTask, Node
from spkid.experiment.evaluate import write_json
from spkid.experiment.experiment import Experiment
from spkid.experiment.phone_adaptation.accuracy import compute_phone_accuracies
from spkid.experiment.phone_adaptation.corpus import resolve_label_source, select_utterances
from spkid.experiment.phone_adaptation.report import format_accuracy_tables, write_accuracy_plot
from spkid.experiment.plan import resolve_sample_rate
from spkid.experiment.planning.planner import PlanContext, Planner, augment_roles, get_input_archives
from spkid.experiment.prepared_corpus import PreparedCorpus
from spkid.formats.digests import compute_column_key, compute_json_key
from spkid.models.phones.adaptation import PhoneAdaptationEvaluator
from spkid.systems.chain import Chain, ParamsProvider, get_empty_params

PAPER_CONFIG_PATH = Path(__file__).with_name("paper.yaml")
RESULT_GROUP = "phones"
TABLE_FILENAME = "table.md"
METRICS_FILENAME = "accuracy.json"
PLOT_STEM = "accuracy"
CONFIG_SECTIONS = (
    "data",
    "features",
    "augment",
    "phones",
    "phone-voices",
    "phone-adaptation",
    "storage",
    "cluster",
)
"""The sections that this experiment reads."""
REPORT_VERSION = 1
"""Increase it when the same errors start to give other result files."""


def _build_chain(config: Config, get_params: ParamsProvider = get_empty_params) -> Chain:
    return Chain(config, PhoneAdaptationEvaluator, get_params)


def _count_speaker_errors(
    evaluator: PhoneAdaptationEvaluator, enrollment: Data, tests: Data, speaker_rows: tuple[Array, Array]
) -> Arrays:
    enrollment_rows, test_rows = speaker_rows
    return evaluator.count_errors(enrollment.read(enrollment_rows), tests.read(test_rows))


class PhoneAdaptationExperiment(Experiment):
    """The experiment of `spkid adapt-phones`."""

    command = "adapt-phones"
    config_file = "phones.yaml"

    @classmethod
    def from_directory(cls, path: Path) -> Self:
        """Open the experiment in `path` with the config that it saved."""
        return cls(path, load_config(path / cls.config_file))

    def run_adaptation(self) -> None:
        """Build the missing archives, and write the result files if they are out of date."""
        directory = self.directory
        with self.open_session():
            directory.check_names_available(
                [self.config_file, TABLE_FILENAME, METRICS_FILENAME, f"{PLOT_STEM}.png", f"{PLOT_STEM}.pdf"]
            )
            errors_node = self._add_errors_node(self.prepare_corpus())
            directory.state["command"] = self.command
            directory.check_names_available(f"{name}.h5" for name in self.graph.nodes)
            self.build([errors_node])
            write_results = partial(self._write_results, errors_node)
            directory.publish({RESULT_GROUP: (self._compute_result_key(errors_node), write_results)})
            archive_paths = {name: self.graph.get_path(node) for name, node in self.graph.nodes.items()}
            directory.link_archives(archive_paths, only=True)

    def list_result_files(self, corpus: PreparedCorpus) -> list[tuple[str, str, bool]]:
        """Return the table's stage, its file name and whether it is up to date."""
        result_key = self._compute_result_key(self._add_errors_node(corpus))
        return [("evaluate", TABLE_FILENAME, self.directory.is_published(RESULT_GROUP, result_key))]

    def _add_errors_node(self, corpus: PreparedCorpus) -> Node:
        """Add the archive of each speaker's phone errors to the graph, with all that it depends on."""
        config = resolve_label_source(self.config, corpus)
        roles = select_utterances(config, corpus)
        config = resolve_sample_rate(_build_chain(config), roles, corpus.bandwidth_hz)
        roles = augment_roles(_build_chain(config), roles)
        planner = Planner(PlanContext(self.graph), _build_chain, config, roles)
        evaluator = planner.system.get_method(PhoneAdaptationEvaluator)
        input_steps = planner.system.get_input_steps(evaluator)
        enrollment = planner.add_steps(input_steps, "enrol")
        tests = planner.add_steps(input_steps, "test")

        enrollment_speakers = enrollment.data.column("speaker")
        test_speakers = tests.data.column("speaker")
        build_parameters = {
            "utterances": [enrollment.utterances_key, tests.utterances_key],
            "speakers": compute_column_key([enrollment_speakers, test_speakers]),
        }
        # Both roles have the same speakers, so their groups of rows pair up.
        task = MapTask(
            partial(_count_speaker_errors, evaluator, enrollment.data, tests.data),
            lambda: list(zip(group_rows(enrollment_speakers), group_rows(test_speakers))),
        )
        inputs = get_input_archives(evaluator, enrollment.data) | get_input_archives(evaluator, tests.data)
        node = Node("phone-errors", "score", planner.get_lineage(evaluator), build_parameters, task, inputs)
        node = planner.add("phone-errors", node)
        planner.context.check_inputs()
        return node

    def _dump_settings(self) -> dict[str, Any]:
        sections = {name: msgspec.to_builtins(self.config[get_sections()[name]]) for name in CONFIG_SECTIONS}
        return {"seed": self.config[GeneralSettings].seed, **sections}

    def _compute_result_key(self, errors_node: Node) -> str:
        return compute_json_key(REPORT_VERSION, errors_node.key, self._dump_settings())

    def _write_results(self, errors_node: Node, output_directory: Path) -> None:
        metrics = compute_phone_accuracies(
            self.graph.get_archive(errors_node), self.config[GeneralSettings].seed
        )
        write_json(output_directory / METRICS_FILENAME, metrics)
        (output_directory / TABLE_FILENAME).write_text(format_accuracy_tables(metrics), "utf-8")
        config_text = yaml.safe_dump(self._dump_settings(), sort_keys=False, allow_unicode=True)
        (output_directory / self.config_file).write_text(config_text, "utf-8")
        write_accuracy_plot(metrics, output_directory / PLOT_STEM)
