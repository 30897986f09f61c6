"""Chooses the subcommand and runs it."""

from collections.abc import Sequence

from lightning_zero.cli import demo, merge, plan
from lightning_zero.cli.command import Parser, exit_on_failure


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(prog="python -m lightning_zero", description="ZeRO strategies for PyTorch Lightning.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    demo.configure(commands.add_parser("demo", help=demo.SUMMARY, description=demo.SUMMARY))
    plan.configure(commands.add_parser("plan", help=plan.SUMMARY, description=plan.SUMMARY))
    merge.configure(commands.add_parser("merge", help=merge.SUMMARY, description=merge.SUMMARY))
    arguments = parser.parse_args(argv)
    with exit_on_failure():
        arguments.run(arguments)
