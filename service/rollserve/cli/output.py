"""Tables for people, and JSON for scripts."""

import json
from typing import Annotated, Any

from cyclopts import Parameter
from rich.console import Console

Flag = Annotated[bool, Parameter(negative="")]


def console() -> Console:
    return Console(markup=False, highlight=False, emoji=False)


def show(as_json: bool, data: Any, view: Any) -> None:
    if as_json:
        print(json.dumps(data), flush=True)
    else:
        console().print(view)
