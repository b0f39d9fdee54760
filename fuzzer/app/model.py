"""What `run --from` makes of a trace."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fuzzer.app import trace as file
from fuzzer.errors import UsageError
from fuzzer.generate import recorded
from fuzzer.generate.strategy import Strategy
from fuzzer.ops.validate import validate
from fuzzer.program.codec import pack, unpack
from fuzzer.program.outcomes import Outcome
from fuzzer.program.steps import Program

_COVERED = ("passed", "failed", "inconclusive", "avoided")


@dataclass
class TracedModel:
    context: file.Context
    programs: list[Program] = field(default_factory=list)
    _calls: dict[int, str] = field(default_factory=dict)  # Each program's call, by its id.
    _reasons: dict[int, str] = field(default_factory=dict)  # Why it is not covered, or "".
    _left_out: Counter[str] = field(default_factory=Counter)

    @classmethod
    def load(cls, path: Path) -> "TracedModel":
        trace = file.read(path)
        model, seen = cls(trace.context), set[bytes]()
        # If the script died, its last call is the likeliest culprit.
        suspects = [
            recent.call for recent in trace.recent[-1:] if recent.state != file.SYNCHRONIZED
        ]
        for call, result in sorted(trace.computing(), key=lambda pair: pair[0] not in suspects):
            if call.op == "backward":
                continue
            try:
                if call.uncovered:
                    raise ValueError(call.uncovered)
                program = unpack(
                    pack(recorded.program_of(call, result, trace.context.backward)), Program
                )
                validate(program)
            except (ValueError, KeyError, IndexError) as error:
                model._left_out[f"{call.op}: {error}"] += 1
                continue
            if pack(program) not in seen:
                seen.add(pack(program))
                model.programs.append(program)
                model._calls[id(program)] = call.op
        if not model.programs:
            raise UsageError(f"{path} holds no call that can be run")
        return model

    def strategies(self, known: Sequence[Strategy]) -> list[Strategy]:
        ops = {program.calls()[0].op for program in self.programs}
        return [
            *(one for one in known if one.op in ops and not one.giant),
            *recorded.strategies_around(self.programs),
        ]

    def note(self, program: Program, outcome: Outcome) -> None:
        if id(program) in self._calls:
            covered = outcome.verdict in _COVERED
            self._reasons[id(program)] = "" if covered else f"{outcome.verdict}: {outcome.reason}"

    def summary(self) -> list[str]:
        missed = Counter(self._left_out)
        for key, op in self._calls.items():
            if reason := self._reasons.get(key, "the run did not reach it"):
                missed[f"{op}: {reason}"] += 1
        total = len(self._calls) + self._left_out.total()
        covered = total - missed.total()
        lines = [
            f"Traced calls: {covered} of {total} distinct ones were checked ({covered / total:.1%})."
        ]
        return lines + [
            f"  not covered, {count}x {reason}"[:200] for reason, count in missed.most_common()
        ]
