"""Cells that read two ways, as 1,234 and 03/04/2024 do.

In training, the table's other cells settle them. At prediction the model does, so that no row's answer depends on
another row. If the other rows contradict it, the table is refused.
"""

from collections.abc import Iterator, Sequence

from veles_lite.data.preprocessing import Column
from veles_lite.data.tables.columns import Clue, Numbers
from veles_lite.data.tables.sheet import Sheet
from veles_lite.errors import BadFormatError, spelt

_SAY_DECIMAL = 'Say which it is with the `decimal` setting, "." or ",".'
_WITH_A_POINT = ("$", "£", "¥", "₹")


def decimal_sign(sheet: Sheet, columns: Sequence[Column], usual: str) -> str:
    """The one that these columns of numbers show, or else the `usual` one."""
    # Where commas part the cells, a lone point is never one of thousands.
    points: list[Clue] = [".", "1.000"] if sheet.delimiter == "," else ["."]
    if comma := _example(sheet, columns, [","]):
        if point := _example(sheet, columns, points):
            raise BadFormatError(f"{sheet.name} has a decimal point, {point}, and a comma, {comma}. Use one.")
        return ","
    if usual == ",":
        return "." if _example(sheet, columns, points) else ","
    doubts: list[Clue] = ["1,000", "1.000"] if sheet.delimiter == ";" else ["1,000"]
    unsettled = [column for column in columns if not column.thousands and column.unit not in _WITH_A_POINT]
    doubt = _example(sheet, unsettled, doubts)
    if doubt and not _example(sheet, columns, points) and not _has_typed_fractions(sheet):
        raise BadFormatError(f"{sheet.name}: {doubt} may have decimals or thousands. {_SAY_DECIMAL}")
    return "."


def decimal_sign_for_a_model(sheet: Sheet, columns: Sequence[Column], trained: str) -> str:
    """One that gives each cell the number which it has alone."""
    columns = [column for column in columns if not isinstance(sheet.cells(column.name), Numbers)]
    shown = decimal_sign(sheet, columns, trained)
    for column in columns:
        # Semicolons part the cells where the comma is taken for decimals.
        meant: dict[Clue, str] = {"1,000": "," if sheet.delimiter == ";" and not column.thousands else trained}
        meant["1.000"] = "." if sheet.delimiter == "," else trained
        if doubt := _example(sheet, [column], [clue for clue, sign in meant.items() if sign != shown]):
            raise BadFormatError(
                f"{sheet.name}: {doubt} may have decimals or thousands. Other cells have the decimal sign {shown!r}, "
                f"and the model was trained with {trained!r}. {_SAY_DECIMAL}"
            )
    return shown


def day_first(sheet: Sheet, name: str, usual: bool | None) -> bool | None:
    """What the column's dates show, or else the `usual` order."""
    orders = {order: sheet.example(name, row) for order, row in sheet.cells(name).orders.items()}
    if "day" in orders and "month" in orders:
        raise BadFormatError(
            f"{sheet.name} has a day first, {orders['day']}, and a month, {orders['month']}. Use one order."
        )
    if orders.keys() == {"either"} and usual is None:
        raise BadFormatError(f"{sheet.name}: {orders['either']} may have its day or its month first. {_say_order()}")
    return True if "day" in orders else False if "month" in orders else usual


def require_the_models_order(sheet: Sheet, column: Column) -> None:
    orders = sheet.cells(column.name).orders
    if "either" not in orders:
        return
    problem = f"{sheet.name}: {sheet.example(column.name, orders['either'])} may have its day or its month first."
    if column.day_first is None:
        raise BadFormatError(f"{problem} {_say_order()}")
    trained, other = ("day", "month") if column.day_first else ("month", "day")
    if other in orders:
        example = sheet.example(column.name, orders[other])
        raise BadFormatError(
            f"{problem} The model was trained with the {trained} first, but {example} has the {other} first. "
            f"{_say_order()}"
        )


def _example(sheet: Sheet, columns: Sequence[Column], clues: Sequence[Clue]) -> str | None:
    def examples() -> Iterator[str]:
        for clue in clues:
            for column in columns:
                if (row := sheet.cells(column.name).first_with(clue)) is not None:
                    yield sheet.example(column.name, row)

    return next(examples(), None)


def _has_typed_fractions(sheet: Sheet) -> bool:
    """Whatever made numbers of those took the point for decimals."""
    typed = (cells.own_numbers for cells in map(sheet.column, sheet.places.values()) if isinstance(cells, Numbers))
    return any((values % 1 > 0).any() for values in typed)


def _say_order() -> str:
    flags = "day_first=true or false (for a model, --day-first or --month-first)"
    return f"Say which with the setting {spelt('day_first=True or False', flags)}."
