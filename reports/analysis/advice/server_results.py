"""The rows of one server. Their `impl` names its flags, as in vllm/moe-backend=triton."""

import statistics
from dataclasses import dataclass

from narrowbench.harness.records.advice_request import Traffic
from narrowbench.harness.records.cells import Cell
from narrowbench.harness.records.operations.servers import SERVING, STEP, SUITE
from narrowbench.harness.records.results import Measurement
from narrowbench.harness.records.servers import ServerFacts
from narrowbench.reports.analysis.advice.engines import Choices

# The search has the first start of a server. The later ones are those of --verify.
SEARCH_ROUND = 1


def launch_name(vendor: str, choices: Choices) -> str:
    flags = "+".join(f"{flag.removeprefix('--')}={value}" for flag, value in choices.items())
    return f"{vendor}/{flags or 'default'}"


def choices_of(impl: str) -> Choices:
    pairs = (pair.partition("=") for pair in impl.partition("/")[2].split("+"))
    return {f"--{flag}": value for flag, _, value in pairs if value}


def traced_steps(traffic: Traffic) -> list[tuple[int, int, int]]:
    """Give the steps that direct the search, as sequences, new tokens and context."""
    prefills = [(1, tokens, tokens) for tokens in traffic.prefills]
    return [*prefills, (traffic.decodes[len(traffic.decodes) // 2], 1, traffic.context)]


def server_cells(
    traffic: Traffic, steps: list[tuple[int, int, int]], env: str, impl: str, round: int
) -> list[Cell]:
    """Give what one start measures. Traces come last, since the first slows the host for good."""
    lengths = {"prompt_tokens": traffic.prompt_tokens, "output_tokens": traffic.output_tokens}
    cases: list[tuple[str, dict[str, int | str]]] = [
        (SERVING, {"users": users, **lengths}) for users in traffic.users
    ]
    cases += [(STEP, {"m": m, "q": new, "context": context}) for m, new, context in steps]
    return [Cell(env=env, suite=SUITE, op=op, case=x, impl=impl, round=round) for op, x in cases]


def _is_timed_load(row: Measurement) -> bool:
    return bool(row.status == "ok" and row.latency and row.server)


@dataclass(frozen=True, eq=False)
class ServerResult:
    choices: Choices
    impl: str
    rows: list[Measurement]

    @property
    def failure(self) -> str | None:
        """Say why some load got no time, or why the server broke in a single step, if so."""
        for row in self.rows:
            has_broken = row.cause and row.cause.code == "server-failed"
            if has_broken or (row.op == SERVING and not _is_timed_load(row)):
                return row.reason or "it gave no times"
        return None

    @property
    def search(self) -> "ServerResult":
        """Give the result as the search saw it."""
        rows = [row for row in self.rows if row.round == SEARCH_ROUND]
        return ServerResult(self.choices, self.impl, rows)

    @property
    def verifying_starts(self) -> int:
        return len({row.round for row in self.rows} - {SEARCH_ROUND})

    def loads(self, users: int) -> list[Measurement]:
        """Give a row from each start. The search's counts only alone, since it picked the lucky."""
        rows = [x for x in self.rows if x.op == SERVING and x.case.get("users") == users]
        timed = [row for row in rows if _is_timed_load(row)]
        return [row for row in timed if row.round > SEARCH_ROUND] or timed

    def token_us(self, users: int) -> list[float]:
        return [statistics.median(row.samples_us) for row in self.loads(users)]

    @property
    def facts(self) -> ServerFacts | None:
        """Give those of the last start, which had the least to compile."""
        rows = sorted(self.rows, key=lambda row: -row.round)
        return next((row.server for row in rows if row.server), None)

    @property
    def steps(self) -> list[Measurement]:
        return [row for row in self.rows if row.op == STEP and row.status == "ok" and row.kernels]
