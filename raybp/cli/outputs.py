"""Results as tables for people, and as JSON, CSV, Parquet, xlsx or UAI for programs."""

import itertools
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, TextIO

from click.exceptions import Exit

from raybp.cli.console import NOT_CONVERGED, SOME_CASES_FAILED, note
from raybp.cli.options import OutputOptions
from raybp.display import printable, printable_lines, text_table
from raybp.errors import InputError, UnknownNameError, suggest
from raybp.files.paths import local_path, suffix_of, without_secrets

if TYPE_CHECKING:
    from raybp.formats.tables import TableWriter
    from raybp.results import CaseTable, Result

FORMATS = ("table", "json", "csv", "tsv", "parquet", "xlsx", "uai")
_BY_SUFFIX = {"txt": "table", "mar": "uai", "map": "uai", "mmap": "uai", "mpe": "uai", "pr": "uai"}
_MOST_ROWS_FOR_RICH = 400  # Past this, rich takes longer than the inference.
_BAR_WIDTH = 20
_RECORDS_PER_WRITE = 64
_as_json = json.JSONEncoder(allow_nan=False).encode


class Output:
    """Writes a command's result. It checks the options before the work starts, so that a mistake costs nothing."""

    def __init__(self, options: OutputOptions, uai: bool = False, in_parts: bool = False) -> None:
        """uai: the UAI format can hold the result. in_parts: its Parquet is a folder that the shards write."""
        self._options = options
        self._path = target = options.output or None
        suffix = suffix_of(target)[1:] or ("parquet" if in_parts else "") if target else "table"
        self.format = (options.format or _BY_SUFFIX.get(suffix, suffix)).lower()
        self.folder = target if in_parts and self.format == "parquet" else None
        if not options.format and self.format not in FORMATS:
            raise InputError(
                f"The name {without_secrets(target or '')} does not say which format to write. Add --format."
            )
        if self.format not in FORMATS:
            raise UnknownNameError(f"There is no format {self.format!r}. {suggest(self.format, FORMATS)}")
        if self.format == "uai" and not uai:
            raise InputError("The UAI format holds only the marginals, map or logz of one query.")
        if self.format in ("parquet", "xlsx") and self._path is None:
            raise InputError(f"--format {self.format} needs --output FILE.")
        if options.trace_messages and suffix_of(options.trace or "") != ".json":
            raise InputError("--trace-messages needs --trace FILE.json.")
        if options.trace and suffix_of(options.trace) not in (".json", ".csv", ".tsv", ".parquet", ".xlsx"):
            raise InputError(f"--trace needs a name that ends in .json or .csv, not {options.trace}.")
        if self.folder:
            from raybp.store.result_files import check_result_target

            check_result_target(self.folder)
        for path in filter(None, (None if self.folder else target, options.trace)):
            check_writable(path)

    @property
    def trace(self) -> bool | str:
        """The engine's `trace` option."""
        return "messages" if self._options.trace_messages else self._options.trace is not None

    @contextmanager
    def stream(self) -> Iterator[TextIO]:
        """Yield the output as a text stream."""
        if not self._path:
            yield sys.stdout
            return
        from raybp.files.writing import text_output

        with text_output(self._path) as stream:
            yield stream

    def write_json(self, document: Any) -> None:
        """Write one JSON document."""
        with self.stream() as stream:
            print(_as_json(document), file=stream)

    def write_rows(self, columns: Sequence[Any], rows: Iterable[Sequence[Any]], footer: str = "") -> None:
        """Write a table in the chosen format. Only the format for people shows the footer."""
        if self.format == "table":
            if columns[0] == "variable" and list(columns[-2:]) == ["type", "id"]:  # The name says both.
                columns, rows = columns[:-2], (row[:-2] for row in rows)
            with self.stream() as stream:
                _print_table(stream, list(map(str, columns)), iter(rows), footer, True)
        else:
            with self._writer(columns) as writer:
                writer.write(rows)

    def _writer(
        self, columns: Sequence[Any], types: list[type] | None = None
    ) -> AbstractContextManager["TableWriter"]:
        from raybp.formats.tables import CsvWriter, table_output

        names = list(map(str, columns))
        if self._path:
            return table_output(self._path, names, self.format, types=types)
        return nullcontext(CsvWriter(sys.stdout, names, "\t" if self.format == "tsv" else ","))

    def write(self, result: "Result", footer: str = "", uai: str = "", **more: Any) -> None:
        """Write a result, and say how it ended."""
        if self.folder:
            note(f"Wrote {without_secrets(self.folder)}: {result.summary}{footer}")
        elif self.format == "json" and hasattr(result, "json_entries"):
            name, entries, others = result.json_entries()
            with self.stream() as stream:
                stream.write(f'{{"{name}": {{')
                for number, (key, value) in enumerate(entries):
                    stream.write(f"{', ' * bool(number)}{json.dumps(key)}: {_as_json(value)}")
                print("}, " + _as_json(more | others | result.claims())[1:], file=stream)
        elif self.format == "json":
            self.write_json(more | result.to_dict())
        elif self.format == "uai":
            with self.stream() as stream:
                stream.write(uai)
        else:
            self.write_rows(result.columns, result.rows(), printable_lines(result.summary + footer))
        self.finish(result)

    def write_cases(self, chunks: Iterator["CaseTable"]) -> None:
        """Write chunk by chunk, in memory that does not grow with the number of cases."""
        first = next(chunks)
        summary, count, failed, reason = first, 0, 0, None

        def counted() -> Iterator["CaseTable"]:
            nonlocal summary, count, failed, reason
            for chunk in itertools.chain([first], chunks):
                summary = chunk if chunk is first else chunk.after(summary)
                count, failed = count + len(chunk), failed + int((~chunk.answered).sum())
                reason = reason or (chunk.errors[chunk.answered.argmin()] if failed else None)
                yield chunk

        if self.format == "json":
            with self.stream() as stream:
                stream.write('{"cases": [')
                records, between = (record for chunk in counted() for record in chunk.json_records()), ""
                while some := list(itertools.islice(records, _RECORDS_PER_WRITE)):
                    stream.write(between + ",\n".join(some))
                    between = ",\n"
                print("], " + _as_json(summary.json_summary() | summary.claims())[1:], file=stream)
        elif self.format == "table":
            with self.stream() as stream:
                rows = (row for chunk in counted() for row in chunk.rows())
                _print_table(stream, list(map(str, first.columns)), rows, "", False)
        else:
            with self._writer(first.columns, first.column_types) as writer:
                for chunk in counted():
                    writer.write_columns(chunk.by_column())
        sys.stdout.flush()
        for name, score in summary.scores.items():
            note(f"{name}: {score}.")
        if failed:
            where = "Their rows say why." if first.columns[-1:] == ["error"] else f"The first: {reason}"
            note(f"{failed:,} of {count:,} cases could not be answered. {where}")
        self.finish(summary, SOME_CASES_FAILED if failed else 0)

    def finish(self, result: "Result", status: int = 0) -> None:
        """Save the trace, note how the run went, and exit with its status."""
        sys.stdout.flush()  # A full disk is reported before the run is said to be done.
        if self._options.trace and result.trace:
            result.trace.save(self._options.trace)
        stats = result.stats
        if self.format == "table" or not result.exact:
            rounds = "" if result.exact else f", {stats.rounds:,} rounds, residual {stats.residual:.2g}"
            where = f"on {stats.actors:,} actors" if stats.actors else "in this process"
            where += "" if stats.device == "cpu" else " with GPUs" if stats.actors else " on the GPU"
            note(
                f"{result.quality.capitalize()}: {stats.method}, {stats.schedule}{rounds}, "
                f"{stats.updates:,} updates {where}, {stats.seconds:.2g} s."
            )
        if result.note:
            note(result.note)
        raise Exit(status or (0 if result.converged else NOT_CONVERGED))


def check_writable(path: str) -> None:
    """Refuse the name of an output file that is a folder, lies in no folder, or is a URI that cannot be reached."""
    from raybp.files.writing import check_local_place

    if local_path(path) is None:
        from raybp.files.folder import Folder

        Folder(path).info()
    check_local_place(path)


def _cell(value: Any, column: str) -> str:
    if not isinstance(value, float):
        return "" if value is None else printable(value)
    if column == "difference":
        return f"{value:+.6f}"
    return f"{value:.2e}" if 0 < abs(value) < 1e-4 else f"{value:.6f}"


def _bar(probability: float, encoding: str | None) -> str:
    if not (encoding or "").lower().startswith("utf"):
        return "#" * round(probability * _BAR_WIDTH)
    whole, eighths = divmod(round(probability * _BAR_WIDTH * 8), 8)
    return "█" * whole + " ▏▎▍▌▋▊▉"[eighths].strip()


def _print_table(
    stream: TextIO, columns: list[str], rows: Iterator[Sequence[Any]], footer: str, bars: bool
) -> None:
    has_bars, grouped = (
        bars and columns[-1:] == ["probability"],
        columns == ["variable", "state", "probability"],
    )

    def lines() -> Iterator[list[str]]:
        previous = None
        for row in rows:
            cells = [_cell(value, column) for value, column in zip(row, columns, strict=True)]
            cells[0], previous = "" if grouped and row[0] == previous else cells[0], row[0]
            yield [*cells, _bar(row[-1], getattr(stream, "encoding", None))] if has_bars else cells

    texts, header = lines(), [printable_lines(column) for column in columns] + [""] * has_bars
    head = list(itertools.islice(texts, _MOST_ROWS_FOR_RICH))
    if stream.isatty() and len(head) < _MOST_ROWS_FOR_RICH:
        from rich import box
        from rich.cells import cell_len
        from rich.console import Console
        from rich.table import Column, Table
        from rich.text import Text

        table = Table(
            *(Column(Text(name), overflow="fold") for name in header), box=box.SIMPLE_HEAD, pad_edge=False
        )
        table.columns[-1].style = "cyan" if has_bars else ""
        for cells in head:
            table.add_row(*map(Text, cells))
        width = sum(max(map(cell_len, column)) + 3 for column in zip(header, *head, strict=True))
        Console(file=stream, width=max(Console().width, width)).print(table)
    else:
        stream.writelines(line + "\n" for line in text_table(header, itertools.chain(head, texts)))
    if footer:
        print(footer, file=stream)
