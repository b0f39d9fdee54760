"""Every command's flags."""

import argparse
from pathlib import Path
from typing import Any, NoReturn

from fuzzer.errors import UsageError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


def _names(text: str) -> list[str]:
    if not (names := text.replace(",", " ").split()):
        raise argparse.ArgumentTypeError("it is empty")
    return names


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name, value


def _corpus_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--corpus", metavar="DIR", help="where findings are kept (corpus)")
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="settings (fuzzer.toml, if it exists)"
    )


def _list_flag(
    parser: argparse.ArgumentParser, flag: str, metavar: str, help: str, **more: Any
) -> None:
    parser.add_argument(flag, type=_names, action="extend", metavar=metavar, help=help, **more)


def _switch(parser: argparse.ArgumentParser, flag: str, help: str) -> None:
    parser.add_argument(flag, action="store_true", default=None, help=help)


def _strategies_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--strategies",
        action="append",
        metavar="PATH",
        help="your own strategies: a file or a folder",
    )


def _worker_flags(parser: argparse.ArgumentParser) -> None:
    _corpus_flags(parser)
    _list_flag(
        parser,
        "--device",
        "D",
        "cuda, xpu, mps, xla, lazy, cpu, cuda:1, all, or any other torch device",
        dest="devices",
    )
    parser.add_argument(
        "--env",
        type=_variable,
        action="append",
        metavar="K=V",
        help="set a variable in the workers",
    )
    parser.add_argument("--setup", metavar="FILE", help="Python that each worker runs first")
    parser.add_argument(
        "--patience", metavar="TIME", help="how long one call may compile before it is a hang (3m)"
    )
    parser.add_argument(
        "--give-up", metavar="TIME", help="how long to wait for a device that is down (30m)"
    )
    _strategies_flag(parser)
    _switch(parser, "--spawn", "start each worker afresh, without fork")


def _triage_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--triage-budget", metavar="TIME", help="for each stage of each finding (1m)"
    )
    _switch(
        parser, "--provoke", "run a fault that left the device down, or took it down three times"
    )


def _workarounds_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workarounds", metavar="FILE", help="load this module in the workers")


def _run_flags(parser: argparse.ArgumentParser) -> None:
    _worker_flags(parser)
    _triage_flags(parser)
    _workarounds_flag(parser)
    parser.add_argument("--duration", metavar="TIME", help="such as 90s, 10m or 8h (8h)")
    parser.add_argument("--seed", type=int, metavar="N", help="for generation (random)")
    parser.add_argument(
        "--workers", type=int, metavar="N", help="for each device (a core each, up to 8)"
    )
    _list_flag(parser, "--only", "OP,...", "test just these ops or families")
    _list_flag(parser, "--skip", "OP,...", "leave these out")
    _list_flag(parser, "--dtype", "DTYPE,...", "test just these dtypes", dest="dtypes")
    parser.add_argument(
        "--from",
        dest="trace",
        metavar="TRACE",
        help="check a traced model's calls, and fuzz around them",
    )
    _switch(parser, "--fail-on-finding", "exit 1 if a fault is confirmed")
    parser.add_argument(
        "--baseline",
        metavar="DIR",
        help="exit 1 only for faults that are new to this read-only corpus, or have returned",
    )


def _fix_flags(parser: argparse.ArgumentParser) -> None:
    _corpus_flags(parser)
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("workarounds.py"),
        metavar="FILE",
        help="(workarounds.py)",
    )
    parser.add_argument(
        "--check",
        action="store_true",
        help="run it once, change nothing, and exit 1 if a call is wrong",
    )
    parser.add_argument(
        "--passes", type=int, default=6, metavar="N", help="run it at most so often (6)"
    )
    parser.add_argument("--time-limit", metavar="TIME", help="end each pass after so long")
    parser.add_argument(
        "--calls", type=int, metavar="N", help="end each pass after so many kernels"
    )
    parser.add_argument(
        "--setup", metavar="FILE", help="Python that our workers need to open the device"
    )
    parser.add_argument(
        "--patience", metavar="TIME", help="how long one call may take before it is a hang (3m)"
    )
    parser.add_argument(
        "--triage-budget", metavar="TIME", help="for each stage of each finding (30s)"
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the command, after --")


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="fuzzer", description="Finds what is broken in a PyTorch GPU stack.")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    def command(
        name: str, help: str, module: str | None = None, json: bool = False
    ) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=help, description=help)
        added.set_defaults(module=module or name)
        if json:
            added.add_argument("--json", action="store_true", help="print JSON")
        return added

    _fix_flags(command("fix", "make a script run right: fuzzer fix -- python app.py"))
    apply = command("apply", "run a command with the workarounds, without editing it")
    apply.add_argument(
        "--workarounds",
        type=Path,
        default=Path("workarounds.py"),
        metavar="FILE",
        help="(workarounds.py)",
    )
    apply.add_argument("command", nargs=argparse.REMAINDER, help="the command, after --")
    _run_flags(run := command("run", "fuzz a device, and keep what breaks"))
    _run_flags(fleet := command("fleet", "do a run on every device of a Ray cluster"))
    fleet.add_argument("--address", metavar="HOST:PORT", help="or auto (a new, local cluster)")
    for one in run, fleet:
        one.add_argument(
            "--junit", type=Path, metavar="FILE", help="also write the result as JUnit XML"
        )
    compare = command(
        "compare", "say what changed between two corpora; exit 1 if a fault is new", json=True
    )
    for name in "old", "new":
        compare.add_argument(name, type=Path, metavar=name.upper(), help="a corpus")
    _corpus_flags(command("list", "list the findings", "list_findings", json=True))
    show = command("show", "print one finding's report", json=True)
    show.add_argument("finding", help="its folder, its id, or the start of its id")
    _corpus_flags(show)
    replay = command("replay", "run findings again; exit 1 if one fails, 2 if that can't be told")
    replay.add_argument(
        "findings",
        nargs="*",
        metavar="FINDING",
        help="a finding, case file or corpus (the whole corpus)",
    )
    _worker_flags(replay)
    _workarounds_flag(replay)
    replay.add_argument("--time-limit", metavar="TIME", help="for each case (5m)")
    explain = command("explain", "work out a finding's rule, evidence and workaround again")
    explain.add_argument("finding", help="its folder, its id, or the start of its id")
    _worker_flags(explain)
    _triage_flags(explain)
    report = command("report", "write the morning report, one HTML page")
    _corpus_flags(report)
    report.add_argument("--output", type=Path, metavar="FILE", help="(report.html in the corpus)")
    workarounds = command(
        "workarounds", "verify the workarounds together, and write them as a module"
    )
    _worker_flags(workarounds)
    workarounds.add_argument(
        "--whole-kernels", action="store_true", help="reroute every call of a faulty kernel"
    )
    workarounds.add_argument(
        "--output",
        type=Path,
        default=Path("workarounds.py"),
        metavar="FILE",
        help="(workarounds.py)",
    )
    _corpus_flags(command("status", "what the run is doing, or how it ended", json=True))
    _worker_flags(command("doctor", "check the set-up, and try the main ops once in each dtype"))
    service = command("service", "run every night, under systemd, Task Scheduler or launchd")
    actions = service.add_subparsers(dest="action", metavar="ACTION", required=True)
    install = actions.add_parser("install", help="write the files; it takes the flags of `run`")
    _run_flags(install)
    install.add_argument("--at", default="23:00", metavar="HH:MM", help="when to start (23:00)")
    install.add_argument("--print", action="store_true", help="show the files, and write nothing")
    for action in (
        install,
        actions.add_parser("uninstall", help="remove the files, and keep the corpus"),
    ):
        action.add_argument(
            "--system", action="store_true", help="systemd's system units, not the user's"
        )
        action.add_argument("--folder", type=Path, metavar="DIR", help="where the files go")
    strategies = command("strategies", "see the built-in ops, or add your own")
    actions = strategies.add_subparsers(dest="action", metavar="ACTION", required=True)
    _strategies_flag(actions.add_parser("list", help="the ops, by family"))
    new = actions.add_parser("new", help="write strategies/NAME.py from one example call")
    new.add_argument("name", metavar="NAME")
    new.add_argument(
        "--like",
        required=True,
        metavar="CALL",
        help="such as 'F.pixel_shuffle(torch.randn(1, 8, 4, 4), 2)', or a finding",
    )
    _corpus_flags(new)
    actions.add_parser(
        "check", help="run strategies on the CPU, and name their mistakes"
    ).add_argument("path", metavar="PATH")
    trace = command("trace", "record the torch calls of a script: fuzzer trace -- python app.py")
    trace.add_argument(
        "--output", type=Path, default=Path("model.trace"), metavar="FILE", help="(model.trace)"
    )
    trace.add_argument(
        "--sync-all",
        action="store_true",
        help="wait for the device after every call, not just each new one",
    )
    trace.add_argument(
        "--show", type=Path, metavar="FILE", help="print a trace's last calls, and run nothing"
    )
    trace.add_argument("command", nargs=argparse.REMAINDER, help="the command, after --")
    return parser
