"""Samples from a model as it trains, for the terminal and samples.jsonl. Drawing them changes no weight."""

import json
import math
import textwrap
import time
from pathlib import Path

from gptlet.errors import Error, brief
from gptlet.inference.language_model import LanguageModel
from gptlet.run.budget import Budget
from gptlet.run.folder import SAMPLES
from gptlet.run.reports import opening_words
from gptlet.settings import Settings
from gptlet.terminal import note
from gptlet.text.template import question_in
from gptlet.tokens.corpus import Corpus
from gptlet.tokens.examples import Examples

PARTS = 5  # without --sample-every, a sample follows each such part of the budget
MAX_SHARE = 0.03  # of the time so far, for samples that nobody asked for
MAX_TOKENS = 60


class Watcher:
    def __init__(self, lm: LanguageModel, corpus: Corpus, settings: Settings, budget: Budget, folder: Path) -> None:
        self.lm, self.settings, self.budget, self.folder = lm, settings, budget, folder
        self.is_asked_for = bool(settings.prompt or settings.sample_every)
        self.parts_done = int(PARTS * budget.progress()) if budget.steps_done else 0
        self.started_at = budget.state.seconds
        self.seconds_spent = 0.0
        self.has_failed = False
        self.sampled_step = 0

        self.prompts = settings.prompt or (opening_words(corpus, settings),)
        self.is_raw = False
        data = corpus.val_or_train
        if not settings.prompt and isinstance(data, Examples):
            self.prompts, self.is_raw = (data.first_exchange(0).prompt,), True
        try:  # now, and not in mid-run
            lm.generate(self.prompts, max_new_tokens=0, raw=self.is_raw)
        except Error as error:
            raise Error(f"--prompt cannot be used: {error}") from error

    def is_due(self) -> bool:
        """The last step's sample is drawn when the run is over, and off its clock."""
        if self.has_failed or self.budget.is_spent():
            return False
        if self.settings.sample_every:
            return self.budget.state.step % self.settings.sample_every == 0
        has_time = self._allowance() >= max(0.01, self.budget.step_seconds / 10)  # for a few tokens at least
        return int(PARTS * self.budget.progress()) > self.parts_done and has_time

    def _allowance(self) -> float:
        if self.is_asked_for or self.budget.state.finished:
            return math.inf
        return MAX_SHARE * (self.budget.state.seconds - self.started_at) - self.seconds_spent

    def sample(self, show: bool = True) -> None:
        started = time.perf_counter()
        deadline = started + self._allowance()
        try:
            for prompt in self.prompts:
                self._record(prompt, self._draw(prompt, deadline), show)
        except Exception as error:  # of an edited model, the memory or the disk
            note(f"Training goes on without samples, since one failed ({brief(error)}).")
            self.has_failed = True
        self.parts_done = int(PARTS * self.budget.progress())
        self.sampled_step = self.budget.state.step
        self.seconds_spent += time.perf_counter() - started

    def _draw(self, prompt: str, deadline: float) -> str:
        """Always with the same random numbers, so that what changes is the model. An edit may have broken the cache."""
        text = ""
        for piece in self.lm.stream(
            prompt, max_new_tokens=MAX_TOKENS, seed=self.settings.seed, raw=self.is_raw, cache=False
        ):
            text += piece
            if time.perf_counter() >= deadline or self.budget.request.signal:
                break
        return text

    def _record(self, prompt: str, text: str, show: bool) -> None:
        step, tokenizer = self.budget.state.step, self.lm.tokenizer
        shown = prompt + text
        if tokenizer.form == "pairs":
            if self.is_raw:
                prompt, text = question_in(prompt, tokenizer.system), text.removeprefix(" ")
            shown = f"Q: {prompt:.400}\nA: {text}"
        with open(self.folder / SAMPLES, "a", encoding="utf-8", newline="\n") as file:
            file.write(json.dumps({"step": step, "prompt": prompt, "text": text}) + "\n")
        if show:
            note(f"step {step:,}  sample:\n" + textwrap.indent(shown.strip("\n"), "  | ", lambda line: True))
