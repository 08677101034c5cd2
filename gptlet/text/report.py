"""What a pass over the sources read, guessed and skipped, to be said in a line each."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from gptlet.terminal import plural, some

MAX_REMARKS = 3


@dataclass
class ReadReport:
    files: int = 0
    records: int = 0
    empty_records: int = 0
    notebooks: int = 0
    examples: int = 0  # pairs, or the lines of a list
    opening: str = ""  # of the first record, line or notebook
    remarks: list[str] = field(default_factory=list)
    fields: dict[str, str] = field(default_factory=dict)  # each with the first file that used it
    guesses: dict[str, dict[str, str]] = field(default_factory=lambda: defaultdict(dict))  # encoding, file, a word
    damaged: Counter[str] = field(default_factory=Counter)  # characters, by file
    skipped_files: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # by the reason
    skipped_pairs: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def saw(self, text: str) -> None:
        self.opening = self.opening or text[:60]

    def lines(self) -> list[str]:
        lines = self.remarks[:MAX_REMARKS]
        if len(self.remarks) > MAX_REMARKS:
            lines.append(f"There are {len(self.remarks) - MAX_REMARKS:,} more such remarks.")
        lines += self._what_was_read()
        for encoding, words in self.guesses.items():
            lines.append(
                f"Guessed the encoding {encoding} for {some(list(words))}, which "
                f"gives {next(iter(words.values()))!r}. If that is wrong, use --encoding."
            )
        if self.damaged:
            lines.append(
                f"{plural(self.damaged.total(), 'character')} in {some(list(self.damaged))} could "
                "not be read, and became U+FFFD. If the file is not damaged, use --encoding."
            )
        for why, names in self.skipped_files.items():
            lines.append(f"Skipped {plural(len(names), 'file')} ({why}): {some(names)}.")
        return lines + self.skipped_pair_lines()

    def skipped_pair_lines(self) -> list[str]:
        reasons = list(self.skipped_pairs.items())[:5]
        return [f"Skipped {plural(len(records), 'record')} {why}: {some(records)}." for why, records in reasons]

    def _what_was_read(self) -> list[str]:
        lines = []
        if self.notebooks:
            lines.append(f"Read the cells of {plural(self.notebooks, 'notebook')}.")
        if self.records:
            empty = f", and skipped {self.empty_records:,} with no text" if self.empty_records else ""
            lines.append(f"Read {plural(self.records, 'record')}{self._from_fields()}{empty}.")
        elif self.examples:
            lines.append(f"Read {plural(self.examples, 'line')}.")
        if lines:
            lines[-1] += f" The first begins {self.opening!r}."
        if self.records and not self.examples:
            lines[-1] += " Each is its own document."
        if self.files > 1:
            lines.append(f"Read {self.files:,} files.")
        return lines

    def _from_fields(self) -> str:
        if len(self.fields) > 1:
            names = [f"{name!r} in {file}" for name, file in self.fields.items() if name]
        else:
            names = [repr(name) for name in self.fields if name]
        return f" from field {', '.join(names)}" if names else ""
