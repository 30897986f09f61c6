"""Measure step time and traffic over a rate-limited link between two network namespaces. It needs root.

Each mode first trains at full speed, past every warm-up. Then `tc` limits the link, and the last steps are timed.
Bytes are read from the interfaces. A second table shows the fast rank's pace when another is slowed to a third.
"""

import argparse
import sys
from collections.abc import Sequence
from functools import partial

from link_timing import SETTLING_STEPS, Results, describe_rate, measure_all
from modes import QADAM_WARM_UP_STEPS, Recipe, modes
from namespaces import NoNamespacesError, two_hosts

from lightning_zero.cli.command import Parser, exit_on_failure, format_table, milliseconds, positive_int, ratio
from lightning_zero.cli.gpt import Shape, parameter_sizes
from lightning_zero.launch import launch

DEFAULT_MODES = ["ddp_fp16", "ddp_powersgd", "zero2", "int8", "bytegrad", "qadam", "low_precision", "async"]
SHAPE, BATCH_SIZE, LEARNING_RATE = Shape(width=128, layers=4, tokens=64), 2, 1e-3


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    steps = arguments.untimed_steps + SETTLING_STEPS + arguments.timed_steps
    recipe = Recipe(SHAPE, BATCH_SIZE, LEARNING_RATE, steps, 2, arguments.ranks_per_host)
    try:
        with exit_on_failure(), two_hosts() as link:
            job = partial(measure_all, link, recipe, arguments)
            results = launch(job, 2 * recipe.ranks_per_host, lambda _, line: print(line, file=sys.stderr))[0]
    except NoNamespacesError as error:
        sys.exit(str(error))
    print(format_results(results, recipe))


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser, names = Parser(description=__doc__), list(modes(1))
    parser.add_argument("modes", nargs="*", default=DEFAULT_MODES, help=f"any of {', '.join(names)}; ddp always runs")
    parser.add_argument("--megabits", type=positive_int, help="per second (default: so that DDP waits 90%% of a step)")
    parser.add_argument("--ranks-per-host", type=positive_int, default=1, help="CPU ranks (default: 1)")
    parser.add_argument("--untimed-steps", type=positive_int, default=QADAM_WARM_UP_STEPS, help="(default: 100)")
    parser.add_argument("--timed-steps", type=positive_int, default=30, help="(default: 30)")
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.modes) - set(names):
        parser.error(f"unknown mode {min(unknown)!r}; choose from {', '.join(names)}")
    return arguments


def format_results(results: Results, recipe: Recipe) -> str:
    ddp, millions = results.runs["ddp"], sum(parameter_sizes(recipe.shape)) / 1e6
    heading = (
        f"A GPT of {millions:.1f}M parameters, on 2 hosts of {recipe.ranks_per_host} CPU rank(s), "
        f"{describe_rate(results.megabits)}. The loss is on held-out text after {recipe.steps} steps.\n"
        f"Without the limit DDP takes {milliseconds(results.unlimited.seconds)}, "
        f"so it waits for {1 - results.unlimited.seconds / ddp.seconds:.0%} of its step."
    )
    rows = [["", "step time", "/ ddp", "sent per host", "/ ddp", "loss"]]
    for mode, run in results.runs.items():
        times = milliseconds(run.seconds), ratio(run.seconds, ddp.seconds)
        sent = f"{run.sent_bytes / 1e6:.2f} MB", f"{run.sent_bytes / ddp.sent_bytes:.3f}x"
        rows.append([mode, *times, *sent, f"{run.loss:.4f}"])
    paces = [["with one rank at a third of its speed", "the fast rank's steps/s", "/ ddp"]]
    for (mode, rate), run in results.stragglers.items():
        speed_up = ratio(results.stragglers["ddp", rate].seconds, run.seconds)
        paces.append([f"{mode}, {describe_rate(rate)}", f"{1 / run.seconds:.1f}", speed_up])
    return "\n\n".join([heading, format_table(rows), *([format_table(paces)] if results.stragglers else [])])


if __name__ == "__main__":
    main()
