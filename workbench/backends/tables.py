"""The look-up tables of the IQ formats as C source, taken from the gguf package."""

TABLES_HEADER = "tables.h"


def tables_header() -> str:
    """The text of `tables.h`. Its includer defines TABLE, the storage class of a table."""
    return ""
