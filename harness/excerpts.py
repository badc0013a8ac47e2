"""Cuts long output between its lines, and says that it did."""

CUT = "[...]"


def last_lines(output: str, characters: int) -> str:
    """The whole lines that fit at the end, or else whole words, where those fill half of the room."""
    if len(output) <= characters:
        return output
    end = output[-characters - 1 :]
    for separator in "\n ":
        if len(rest := end.partition(separator)[2]) > characters // 2:
            return f"{CUT}{separator}{rest}"
    return f"{CUT}{output[-characters:]}"


def first_lines(output: str, characters: int) -> str:
    """As `last_lines`, from the start."""
    if len(output) <= characters:
        return output
    start = output[: characters + 1]
    for separator in "\n ":
        if len(rest := start.rpartition(separator)[0]) > characters // 2:
            return f"{rest}{separator}{CUT}"
    return f"{output[:characters]}{CUT}"
