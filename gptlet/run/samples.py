"""Samples from a model as it trains, for the terminal and samples.jsonl. Drawing them changes no weight."""

import json
import textwrap
from functools import cached_property

from gptlet.errors import brief
from gptlet.model.gpt import GPT, evaluating
from gptlet.run.budget import Budget
from gptlet.run.folder import SAMPLES
from gptlet.run.plan import Plan
from gptlet.sampling.sampler import Sampler, cache_works
from gptlet.settings import DrawSettings
from gptlet.terminal import note

PARTS = 5  # without --sample-every, a sample follows each such part of the budget
MIN_STEPS = 50  # between samples that nobody asked for. A sample takes about as long as a step or two
MAX_TOKENS = 60


class Samples:
    def __init__(self, model: GPT, plan: Plan, budget: Budget) -> None:
        self.model, self.plan, self.budget = model, plan, budget
        settings, corpus = plan.settings, plan.corpus
        tokens = corpus.val if corpus.val.epoch_tokens else corpus.train
        self.prompts = settings.prompt or (tokens.default_prompt(is_fine_tune=bool(settings.init)),)
        # Always the same seed, so that what changes from one sample to the next is the model.
        self.settings = DrawSettings(max_new_tokens=MAX_TOKENS, seed=settings.seed)
        self.parts_done = int(PARTS * budget.progress()) if budget.steps_done else 0
        self.sampled_step = budget.state.step
        self.has_failed = False
        list(Sampler(model, corpus.tokenizer).begin(settings.prompt, self.settings))  # refuse one now, not in mid-run

    @cached_property
    def sampler(self) -> Sampler:
        return Sampler(self.model, self.plan.corpus.tokenizer, cache_works(self.model), inference_mode=False)

    def is_due(self) -> bool:
        """The last step's sample is not: it is drawn when the run is over, and off its clock."""
        settings, step = self.plan.settings, self.budget.state.step
        if self.budget.is_spent():
            return False
        if settings.sample_every:
            return step % settings.sample_every == 0
        is_next_part = int(PARTS * self.budget.progress()) > self.parts_done
        return is_next_part and (bool(settings.prompt) or step - self.sampled_step >= MIN_STEPS)

    def draw(self) -> None:
        self.parts_done = int(PARTS * self.budget.progress())
        self.sampled_step = self.budget.state.step
        try:
            with evaluating(self.model):  # once, and not for each token
                for prompt in () if self.has_failed else self.prompts:
                    self._draw_one(prompt)
        except Exception as error:  # of an edited model, the memory or the disk
            note(f"Training goes on without samples, since one failed ({brief(error)}).")
            self.has_failed = True

    def _draw_one(self, prompt: str) -> None:
        sampler, step = self.sampler, self.sampled_step
        [row] = sampler.begin([prompt], self.settings)
        for _ in sampler.extend([row], self.settings, sampler.randomness(self.settings.seed)):
            if self.budget.own_signal:
                break
        with open(self.plan.folder.path / SAMPLES, "a", encoding="utf-8", newline="\n") as file:
            file.write(json.dumps({"step": step, "prompt": prompt, "text": row.sample().text}) + "\n")
        note(f"step {step:,}  sample:\n" + textwrap.indent(row.with_prompt().strip("\n"), "  | ", lambda line: True))
