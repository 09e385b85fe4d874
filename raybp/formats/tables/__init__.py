"""Tables in CSV, xlsx and Parquet files.

`sniff` finds a table's separator and header for both readers: `read` streams rows in Python, and `chunks`
reads columns with Arrow, in pieces that separate processes can share out.
"""

from raybp.formats.tables.read import Table, open_table
from raybp.formats.tables.write import CsvWriter, TableWriter, table_output

__all__ = ["CsvWriter", "Table", "TableWriter", "open_table", "table_output"]
