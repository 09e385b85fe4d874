"""Bounds on what a file may ask for. Each is checked before the memory is taken."""

MAX_FILE_BYTES = 2 * 2**30  # A model file is held whole; a table of cases is streamed and may be longer.
FREELY_UNPACKED_BYTES = 128 * 2**20
MAX_UNPACKING_RATIO = 300
MAX_IMPLIED_ENTRIES = 2**26  # Table entries that a file does not spell out, over all its tables.
MAX_TOTAL_STATES = 2**28
MAX_XML_DEPTH = 100
MAX_XML_ELEMENTS = 5_000_000
MAX_LINE_CHARACTERS = 2**22
MAX_SHEET_ROWS = 2**20
MAX_SHEET_COLUMNS = 2**14


def unpacking_fault(packed: int, unpacked: int) -> str | None:
    """Return why this many bytes may not be unpacked, or None if they may."""
    if unpacked <= max(FREELY_UNPACKED_BYTES, MAX_UNPACKING_RATIO * packed):
        return None
    return (
        f"The file unpacks to over {FREELY_UNPACKED_BYTES >> 20} MiB and over {MAX_UNPACKING_RATIO} times "
        "its size, which is past the limit."
    )
