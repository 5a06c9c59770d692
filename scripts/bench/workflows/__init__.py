"""The commands for scores, embeddings and conversations, on a small and a large input, each beside a peer."""

from collections.abc import Iterable
from pathlib import Path

from threadpoolctl import threadpool_limits

from scripts.bench.timing import SPKID, Benchmark, ProcessCost, measure_command
from scripts.bench.workflows.audio import generate_audio_cases
from scripts.bench.workflows.case import Case
from scripts.bench.workflows.simulated import generate_simulated_cases

HEADER = "| Command | Input | Seconds | GB | Peer | Time ÷ peer's | CPU time ÷ peer's | Memory ÷ peer's |"
ALIGNMENT = "|---|---|--:|--:|---|--:|--:|--:|"


def benchmark_workflows(bench: Benchmark) -> None:
    """The commands for scores, embeddings and conversations, on small and large inputs"""
    print(f"{HEADER}\n{ALIGNMENT}")
    for generate_cases in generate_simulated_cases, generate_audio_cases:
        for is_large in False, True:
            directory = bench.make_empty_directory(f"{generate_cases.__name__}-{is_large}")
            with threadpool_limits(1):  # Idle BLAS threads of this process would compete with the commands.
                _print_rows(generate_cases(bench, directory, is_large), directory)


def _print_rows(cases: Iterable[Case], directory: Path) -> None:
    """Run each case and its peer in `directory`, and print a row of the table. A peer is run only once."""
    peer_costs: dict[tuple, ProcessCost] = {}
    for case in cases:
        if case.peer.command not in peer_costs:
            peer_costs[case.peer.command] = measure_command(*case.peer.command, cwd=directory)
        peer_cost = peer_costs[case.peer.command]
        cost = measure_command(SPKID, *case.arguments, cwd=directory)
        print(
            f"| {case.name} | {case.input_size} | {cost.seconds:.1f} | {cost.gigabytes:.2f} "
            f"| {case.peer.name} | {cost.seconds / peer_cost.seconds:.1f} "
            f"| {cost.cpu_seconds / peer_cost.cpu_seconds:.1f} "
            f"| {cost.gigabytes / peer_cost.gigabytes:.1f} |",
            flush=True,
        )
