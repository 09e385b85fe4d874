"""Options that several commands share. Each group is a dataclass, declared once."""

import functools
from dataclasses import dataclass
from typing import Annotated, Any

from raybp.cli.parameters import argument, option
from raybp.cli.paths import Role
from raybp.methods.auto import METHODS


def output_option(text: str, metavar: str = "PATH", panel: str | None = None) -> Any:
    """Return the option --output, or -o."""
    return option(panel, text, "--output", "-o", metavar=metavar)


_query = functools.partial(option, "Query")
_method = functools.partial(option, "Method")
_place = functools.partial(option, "Where to run")
_output = functools.partial(option, "Output")

# Every path is text, since pathlib would fold the slashes of a URI.
ModelPath = Annotated[
    str,
    argument(
        "A BIF, XMLBIF, NET, XDSL, UAI or libDAI .fg file, which may be gzipped; or a NAME.raybp store.",
        "MODEL",
    ),
    Role.INPUT,
]
Address = Annotated[str | None, _place("Join the Ray cluster with this head.", metavar="HOST:PORT")]
Resources = Annotated[
    str | None,
    _place(
        "What each worker reserves, as in CPU=4,memory=8GiB,ssd=1. Default: its share of what its node has free.",
        metavar="NAME=AMOUNT,...",
    ),
]
Encoding = Annotated[
    str | None,
    option("Input", "Of the text files that are read, as in cp1252. Default: UTF-8.", metavar="NAME"),
]
Missing = Annotated[
    list[str] | None,
    option("Input", "A cell of the cases that means unknown, as in '?'. Repeat for more.", metavar="TEXT"),
]


@dataclass
class QueryOptions:
    """What is observed or set, and how input files are decoded."""

    evidence: Annotated[
        list[str] | None, _query("Observe a state. Repeat for more.", "--evidence", "-e", metavar="VAR=STATE")
    ] = None
    do: Annotated[list[str] | None, _query("Set a state by intervention.", "--do", metavar="VAR=STATE")] = (
        None
    )
    likelihood: Annotated[
        list[str] | None, _query("Soft evidence: a weight per state.", metavar="VAR=0.9,0.2")
    ] = None
    evidence_file: Annotated[
        str | None,
        _query(
            "A UAI evidence file, or a CSV, xlsx or Parquet table with columns variable and state.",
            metavar="FILE",
        ),
        Role.INPUT,
    ] = None
    unknown: Annotated[
        str, _query("Evidence on a variable that the model lacks: error or drop.", metavar="OUTCOME")
    ] = "error"
    encoding: Encoding = None


@dataclass
class EngineOptions:
    """The engine's settings, and where it runs."""

    method: Annotated[
        str,
        _method(f"One of {', '.join(METHODS)}. auto is exact whenever that fits.", metavar="NAME"),
    ] = "auto"
    schedule: Annotated[
        str | None,
        _method(
            "On trees: collect-distribute, dataflow. On loops: synchronous, frontier, sequential, random, "
            "active-set, residual, splash, spanning-tree, asynchronous, or your own as module:Class or "
            "file.py:Class.",
            metavar="NAME",
        ),
        Role.SCHEDULES,
    ] = None
    damping: Annotated[float | None, _method("Weight of the old message, from 0 to below 1.")] = None
    tolerance: Annotated[float, _method("Largest move that counts as converged; 0 runs every round.")] = 1e-6
    max_rounds: Annotated[int, _method("Most rounds of loopy propagation.")] = 1000
    time_limit: Annotated[float | None, _method("Seconds allowed.", metavar="SECONDS")] = None
    memory_limit: Annotated[
        str | None, _method("Per worker, as in 8GiB. Default: half of what is free.", metavar="SIZE")
    ] = None
    order: Annotated[
        str | None, _method("Variables to eliminate first, in this order.", metavar="VAR,VAR,...")
    ] = None
    warm_start: Annotated[
        str | None,
        _method("Start from the messages that this result has kept.", metavar="FOLDER"),
        Role.REPLACEABLE_INPUT,
    ] = None
    seed: Annotated[
        int | None, _method("Seed of every random choice. Default: 0, but new samples each time.")
    ] = None
    workers: Annotated[
        int | None, _place("Run on this many Ray actors, on a private local Ray unless --address is given.")
    ] = None
    address: Address = None
    resources: Resources = None
    actor_per_node: Annotated[
        bool, _place("One Ray actor per variable, factor or clique.", "--actor-per-node")
    ] = False
    checkpoint: Annotated[
        str | None,
        _place("Save progress to this folder, and resume from it.", metavar="FOLDER"),
        Role.CHECKPOINT,
    ] = None
    threads: Annotated[int | None, _place("Threads per process. Default: its share of the cores.")] = None
    device: Annotated[
        str, _place("cpu, or cuda for synchronous loopy propagation on a GPU.", metavar="NAME")
    ] = "cpu"


@dataclass
class OutputOptions:
    """Where the result and the trace go, and in which format."""

    format: Annotated[
        str | None,
        _output(
            "table, json, csv, parquet, xlsx or uai. Default: by the suffix of --output, or table.",
            metavar="NAME",
        ),
    ] = None
    output: Annotated[
        str | None,
        output_option(
            "Write the result to this file or URI. A stored model's Parquet is a folder.", panel="Output"
        ),
        Role.OUTPUT,
    ] = None
    trace: Annotated[
        str | None,
        _output("Record the run: Chrome trace format (.json) or a table (.csv).", metavar="FILE"),
        Role.OUTPUT,
    ] = None
    trace_messages: Annotated[
        bool, _output("With --trace, record every message too.", "--trace-messages")
    ] = False


@dataclass
class BuildOptions:
    """How and where a NAME.raybp store is built."""

    parts: Annotated[
        int | None, _place("Cut the store into this many parts. Default: one per 2 million factors.")
    ] = None
    workers: Annotated[
        int | None,
        _place(
            "Build it as this many Ray tasks at a time, on a private local Ray unless --address is given."
        ),
    ] = None
    address: Address = None
    resources: Resources = None
