"""How a state is keyed, whatever the engine. Needs no torch."""

Key = tuple[str, str]

# A moment of a phase is the number of steps taken, or one of these.
MomentName = int | str
BUILT = "built"  # the model, before an engine has it
FRESH = "fresh"  # just before a checkpoint is loaded
SAVED = "saved"  # just after the save

# The states that are the harness's own words. Every other state of a parameter is named by its optimizer.
MASTER = "fp32"
WORKING = "working"
FROZEN = "frozen"
BUFFER = "buffer"
GROUP = "group"
GRADIENT = "gradient"
ROUTES = "routes"  # of a layer with experts, beside the gradients of a step
OWN_STATES = (MASTER, WORKING, FROZEN, BUFFER, GROUP)

ENGINE = "<engine>"
SCHEDULER = "<scheduler>"
LOSS_SCALER = "<loss scaler>"
OPTIMIZER = "<optimizer>"  # what it saves that belongs to no parameter and no group
LOSS = (ENGINE, "loss")
SIDE_MODEL = ": "  # between the name of a model other than the first and the name of its parameter

# These options of a group choose a kernel, and leave the mathematics alone.
KERNEL_CHOICES = ("foreach", "fused", "capturable")


def group_name(index: int) -> str:
    return f"<group {index}>"


def is_group(name: str) -> bool:
    return name.startswith("<group ")


def group_index(name: str) -> int | None:
    """None for any other name, and for a group of another optimizer than the first."""
    number = name.removeprefix("<group ").removesuffix(">")
    return int(number) if is_group(name) and number.isdigit() else None


def of_group(field: str, index: int) -> str:
    """One group's entry in a field of the scheduler."""
    return f"{field} of {group_name(index)}"


def group_in(key: Key) -> str | None:
    """The group to which an option, or such an entry, belongs."""
    return next(filter(is_group, (key[0], key[1].rpartition(" of ")[2])), None)


def extra_state_name(module: str) -> str:
    """What else a module saves, as through `get_extra_state`, counts as a buffer under this name."""
    return f"<extra state of {module or 'the model'}>"


def is_extra_state(key: Key) -> bool:
    return key[1] == BUFFER and not is_parameter(key[0])


def is_parameter(name: str) -> bool:
    return not name.startswith("<")
