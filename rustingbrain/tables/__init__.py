"""Models of tables: reading a table as people save it, fitting a Network to it, and writing predictions."""

from importlib.util import find_spec

from ..extras import install_line

if _missing := [library for library in ("pandas", "pyarrow", "openpyxl") if find_spec(library) is None]:
    raise ValueError(f"Tables need {', '.join(_missing)}. Run: {install_line('tables')}")

import pandas as pd  # other modules take it from here, so that the check above comes first

__all__ = ["pd"]
