"""What a pass over the sources read, guessed and skipped, to be said in a line each."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from gptlet.terminal import plural, some
from gptlet.tokens.reading import damage_note, guess_note
from gptlet.toolbox.chat.template import Turn

MAX_REMARKS = 3
MAX_NAMES = 30  # of fields, since ids are sometimes keys


@dataclass
class Tally:
    count: int = 0
    first: str = ""

    def add(self, name: str) -> None:
        self.count += 1
        self.first = self.first or name

    def __str__(self) -> str:
        return self.first if self.count == 1 else f"{self.first} and {self.count - 1:,} more"


@dataclass
class ReadReport:
    files: int = 0
    records: int = 0
    empty_records: int = 0
    notebooks: int = 0
    examples: int = 0  # pairs, or the lines of a list
    opening: str = ""  # of the first record, line or notebook
    system: str | None = None  # the system prompt that all conversations have, or "" if they differ
    stopped_at: int = 0  # tokens, if --max-tokens ended the reading. The readers' counts are then ahead of what is used
    remarks: list[str] = field(default_factory=list)
    fields: dict[str, str] = field(default_factory=dict)  # each with the first file that used it
    unused: dict[str, None] = field(default_factory=dict)  # fields, in the order in which they came
    guesses: dict[str, dict[str, str]] = field(default_factory=lambda: defaultdict(dict))  # encoding, file, a word
    damaged: Counter[str] = field(default_factory=Counter)  # characters, by file
    skipped_files: dict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))  # by the reason
    skipped_pairs: dict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))

    def saw(self, text: str) -> None:
        self.opening = self.opening or text[:60]

    def saw_conversation(self, turns: list[Turn], fields: list[str], unused: list[str]) -> None:
        self.records += 1
        self.examples += 1
        self.saw(next(turn.text for turn in turns if turn.role == "user"))
        self.fields |= dict.fromkeys(fields, "")
        self._add_unused(unused)
        system = turns[0].text if turns[0].role == "system" else ""
        self.system = system if self.system in (None, system) else ""

    def saw_unused(self, record: Any, fields: list[str]) -> None:
        """Of a record that is read as text."""
        if isinstance(record, dict) and len(record) > 1:
            used = {name.lower() for each in fields for name in (each, each.partition(".")[0])}
            self._add_unused([key for key in record if key.lower() not in used])

    def _add_unused(self, names: list[str]) -> None:
        if len(self.unused) < MAX_NAMES:
            self.unused |= dict.fromkeys(names)

    def lines(self) -> list[str]:
        lines = self.remarks[:MAX_REMARKS]
        if len(self.remarks) > MAX_REMARKS:
            lines.append(f"There are {len(self.remarks) - MAX_REMARKS:,} more such remarks.")
        lines += self._what_was_read() + self.unused_lines()
        for encoding, words in self.guesses.items():
            lines.append(guess_note(encoding, some(list(words)), next(iter(words.values()))))
        if self.damaged:
            lines.append(damage_note(self.damaged.total(), some(list(self.damaged))))
        for why, files in self.skipped_files.items():
            lines.append(f"Skipped {plural(files.count, 'file')} ({why}): {files}.")
        return lines + self.skipped_pair_lines()

    def unused_lines(self) -> list[str]:
        names = [name[:60] or "(unnamed)" for name in self.unused]
        return [f"Unused fields: {some(names, MAX_NAMES)}."] if names else []

    def skipped_pair_lines(self) -> list[str]:
        reasons = list(self.skipped_pairs.items())[:8]
        return [f"Skipped {plural(records.count, 'record')} {why}: {records}." for why, records in reasons]

    def _what_was_read(self) -> list[str]:
        begins = f" The first begins {self.opening!r}." if self.opening else ""
        if self.stopped_at:
            return [f"Read the first {self.stopped_at:,} tokens{self._from_fields()}, and no further.{begins}"]
        lines = []
        if self.notebooks:
            lines.append(f"Read the cells of {plural(self.notebooks, 'notebook')}.")
        if self.records:
            empty = f", and skipped {self.empty_records:,} with no text" if self.empty_records else ""
            lines.append(f"Read {plural(self.records, 'record')}{self._from_fields()}{empty}.")
        elif self.examples:
            lines.append(f"Read {plural(self.examples, 'line')}.")
        if lines:
            lines[-1] += begins
        if self.records and not self.examples:
            lines[-1] += " Each is its own document."
        if self.files > 1:
            lines.append(f"Read {self.files:,} files.")
        return lines

    def _from_fields(self) -> str:
        names = []
        for name, file in self.fields.items():
            if name:
                names.append(f"{name!r} in {file}" if file and len(self.fields) > 1 else repr(name))
        return f" from field{'s' if len(names) > 1 else ''} {', '.join(names)}" if names else ""
