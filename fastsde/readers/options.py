"""What a caller can say about a file. Each is a keyword of `read` and an option of the commands."""

from collections.abc import Sequence
from dataclasses import dataclass

CHOICES = {
    "decimal": (".", ","),
    "durations": ("h:m", "m:s"),
    "spellings": ("keep", "merge"),
    "repeated_times": ("mean", "first", "last"),
    "changing_labels": ("first", "last"),
}


@dataclass(frozen=True, kw_only=True)
class Options:
    regression: bool = False
    require_labels: bool = True
    unlabelled: bool = False
    series_column: str | None = None
    time_column: str | None = None
    label_column: str | None = None
    variable_column: str | None = None
    value_column: str | None = None
    categories: Sequence[str] = ()
    channels: Sequence[str] = ()
    ignore: Sequence[str] = ()
    encoding: str = "utf-8-sig"
    separator: str | None = None
    decimal: str | None = None
    date_format: str | None = None
    durations: str | None = None
    na_values: Sequence[str] = ()
    real_values: Sequence[float] = ()
    skip_lines: Sequence[int] = ()
    spellings: str | None = None
    repeated_times: str | None = None
    changing_labels: str | None = None

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) not in (None, *choices):
                raise ValueError(f"{name} is {value!r}, but must be one of {choices}.")
        for name in ("categories", "channels", "ignore", "na_values", "real_values", "skip_lines"):
            if isinstance(value := getattr(self, name), str | int | float):
                raise TypeError(f"{name} must be a list, such as [{value!r}].")
        if self.unlabelled:
            object.__setattr__(self, "require_labels", False)
        if self.separator is not None and (len(self.separator) != 1 or self.separator in '"\n\r'):
            raise ValueError(f"The separator is {self.separator!r}, but must be one character.")

    def check_skipped(self, count: int) -> None:
        for number in self.skip_lines:
            if not 1 <= number <= count:
                raise ValueError(f"--skip-lines names line {number}, but it has {count} lines.")
