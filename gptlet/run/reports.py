"""What a run says: its plan at the start, and at the end what it kept, a sample and what to do next."""

import math
import os
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
from torch.optim import Optimizer

from gptlet.errors import Error
from gptlet.formats.tensors import weights_metadata
from gptlet.inference import copying
from gptlet.inference.language_model import LanguageModel
from gptlet.inference.loading import load_language_model
from gptlet.run.budget import Budget
from gptlet.run.checkpoint import optimizers_in
from gptlet.run.folder import read_rows
from gptlet.run.plan import Plan
from gptlet.runtime import Runtime
from gptlet.settings import DEFAULTS, MODEL_OPTIONS, Settings
from gptlet.terminal import command, count, duration, note, plural, show, size, some
from gptlet.text.remote import without_secrets
from gptlet.text.sources import absolute
from gptlet.text.template import question_in
from gptlet.tokens.corpus import Corpus
from gptlet.tokens.examples import Examples
from gptlet.training.matmul import uses_onednn
from gptlet.training.recipe import affordable_tokens, in_steps

MAX_SEARCHED = 50_000_000  # bytes of training text, which take a few seconds to search for copies


def announce(plan: Plan, corpus: Corpus, runtime: Runtime, folder: Path, optimizer: Optimizer | None = None) -> None:
    settings = plan.settings
    resumed = f", {'saved' if settings.dry_run else 'resumed'} at step {plan.state.step:,}" if plan.state else ""
    library = ", by oneDNN" if uses_onednn(settings, runtime) else ""
    lines = [
        f"Run      {folder}{resumed}",
        f"Text     {_text(settings, corpus)}",
        f"Model    {_model(plan)}",
        f"Batch    {_batch(settings, corpus, runtime)}",
        f"Recipe   {_recipe(settings, optimizer)}",
        f"Device   {runtime.describe()}{library}, about {size(plan.memory)} for tensors",
        f"Budget   {_budget(plan, corpus)}",
    ]
    if runtime.rank == 0:
        (show if settings.dry_run else note)("\n".join(lines))


def _text(settings: Settings, corpus: Corpus) -> str:
    distinct = {os.path.realpath(absolute(text)): without_secrets(text) for text in settings.text}
    names = some([Path(text).name or text for text in distinct.values()]) or "the built-in Python reference"
    line = f"{f'up to {settings.max_tokens:,} tokens of ' if settings.max_tokens else ''}{names}: {corpus.describe()}"
    if settings.eval_tokens < len(corpus.val):
        line += f" ({count(settings.eval_tokens)} validation tokens are scored)"
    return line


def _model(plan: Plan) -> str:
    config = plan.config
    origin = f"{plan.settings.init}, " if plan.settings.init else ""
    parts = [plural(config.n_layer, "layer"), plural(config.n_head, "head")]
    parts += [f"width {config.n_embd}", f"context {config.context}"]
    parts += [f"{name}={getattr(config, name)}" for name in MODEL_OPTIONS if getattr(config, name) != DEFAULTS[name]]
    return f"{origin}{count(plan.parameter_count)} parameters: {', '.join(parts)}"


def _batch(settings: Settings, corpus: Corpus, runtime: Runtime) -> str:
    line = f"{settings.batch_size} x {settings.context} tokens"
    if corpus.form != "text":
        line = (
            f"{settings.batch_size} {corpus.form} of {corpus.sequence_length(settings.context):.0f} tokens on average"
        )
    passes = math.ceil(settings.batch_size / runtime.world_size / settings.micro_batch_size)
    return f"{line}, in {passes} passes" if passes > 1 else line


def _recipe(settings: Settings, optimizer: Optimizer | None) -> str:
    """Of the optimizer that train.py made, if it has been made."""
    embedding_decay: float | None
    if optimizer:
        each = optimizers_in(optimizer)[::-1]
        rates = [(type(one).__name__, float(one.param_groups[0]["lr"])) for one in each]
        decay = each[0].defaults.get("weight_decay", 0)
        embedding_decay = optimizer.param_groups[0].get("weight_decay")
    else:
        rates = [("Muon", settings.muon_lr)] if settings.optimizer == "muon" else []
        rates.append(("AdamW", settings.lr))
        decay, embedding_decay = settings.weight_decay, settings.embedding_decay
    (name, lr), *others = rates
    parts = [f"{name} at learning rate {lr:g}"]
    parts += [f"{name} at {lr:g}" for name, lr in others]
    on_embeddings = "" if embedding_decay in (None, decay) else f" ({embedding_decay:g} on embeddings)"
    parts += [f"weight decay {decay:g}{on_embeddings}", f"dropout {settings.dropout:g}"]
    if settings.schedule != "wsd" or settings.min_lr:
        parts.append(f"{settings.schedule} schedule" + (f" down to {settings.min_lr:g}" if settings.min_lr else ""))
    if settings.lora:
        parts.append(f"LoRA of rank {settings.lora}")
    if settings.freeze_embeddings:
        parts.append("embeddings frozen")
    return ", ".join(parts)


def _budget(plan: Plan, corpus: Corpus) -> str:
    settings = in_steps(plan.settings, corpus)
    if settings.steps:
        budget = f"{plural(settings.steps, 'step')}:"
        tokens = float(settings.steps * settings.batch_size * corpus.sequence_length(settings.context))
    else:
        budget = f"{settings.minutes:g} minute{'' if settings.minutes == 1 else 's'}: roughly"
        tokens = affordable_tokens(settings, len(corpus.train), plan.config.vocab_size, plan.speed)
    return f"{budget} {count(tokens)} tokens, {tokens / len(corpus.train):,.2f} epochs"


def resume_command(folder: Path, runtime: Runtime) -> str:
    return "the same torchrun command" if runtime.world_size > 1 else command("train", "--out", folder)


def report(budget: Budget, folder: Path, settings: Settings) -> None:
    state = budget.state
    if budget.runtime.rank:
        return
    if not state.finished:
        resume = resume_command(folder, budget.runtime)
        note(f"Stopped and saved at step {state.step:,}. To go on from that checkpoint: {resume}")
        return
    if budget.text_is_used_up():
        epochs = round(state.step * budget.step_tokens / budget.text_tokens)
        note(f"Stopped early: after {epochs} epochs the text is used up. More text would help; more time would not.")

    trained = f"Trained {plural(state.step, 'step')} in {duration(state.seconds)}."
    best = weights_metadata(folder)
    if "val_loss" not in best:
        note(f"{trained} {folder} keeps the last model.")
        return
    step, loss = int(best["step"]), float(best["val_loss"])
    bits = float(best.get("val_bits_per_byte", "nan"))
    kept = f"the {settings.keep} model, from step {step:,}: validation loss {loss:.3f}, {bits:.3f} bits per byte"
    note(f"{trained}\n{folder} keeps {kept}.")
    for first in islice(read_rows(folder), 1):
        if first["step"] == 0 and "val_loss" in first:
            note(f"Validation loss was {first['val_loss']:.3f} before fine-tuning, and is {loss:.3f} after.")
    if step == 0:
        note("Nothing improved on the original: try a lower --lr, or more text.")


def opening_words(corpus: Corpus, settings: Settings) -> str:
    """Left to itself, a fine-tuned model starts as it learned to before. So it is given a few words."""
    data = corpus.val_or_train
    if isinstance(data, Examples) or not settings.init:
        return ""
    text = corpus.tokenizer.decode(data.windows(np.array([1]), 12)[0])
    return text.split(corpus.tokenizer.end_token)[0].rpartition(" ")[0].strip()


def sample_of(lm: LanguageModel, corpus: Corpus, settings: Settings) -> Iterator[str]:
    """What a run's model writes, in pieces as it is drawn."""
    data = corpus.val_or_train
    if corpus.form == "lines":
        items = lm.generate(num_samples=10, max_new_tokens=min(settings.context, 200), seed=settings.seed)
        yield "\n".join(item.text for item in items)
    elif isinstance(data, Examples):
        chosen = [data.first_exchange(number) for number in np.unique(np.arange(4) * len(data.rows) // 4)]
        answers = lm.generate([prompt for prompt, _, _ in chosen], raw=True, max_new_tokens=100, temperature=0)
        end, system = corpus.tokenizer.end_token, corpus.tokenizer.system
        chosen = [each._replace(prompt=each.prompt.replace(end, "\n")) for each in chosen]  # between earlier turns
        yield "\n\n".join(
            f"Question  {question_in(prompt, system):.400}\n"
            f"Model     {answer.text.removeprefix(' ')}\n"
            f"True      {true.removeprefix(' '):.400}"
            for (prompt, true, _), answer in zip(chosen, answers, strict=True)
        )
    else:
        opening = opening_words(corpus, settings)
        yield opening
        yield from lm.stream(opening, max_new_tokens=120, seed=settings.seed, stop="\n" * 6)


def _say_how_much_is_copied(lm: LanguageModel, corpus: Corpus, settings: Settings, shown: str, more: int) -> None:
    opening = opening_words(corpus, settings)
    texts = [shown.removeprefix(opening)]
    if more:
        samples = lm.generate(opening, num_samples=more, max_new_tokens=120, seed=settings.seed ^ 1)
        texts += [sample.text for sample in samples]
    copies = copying.find_copies(texts, copying.training_text(corpus))
    note(f"\nOf this sample{f' and {more} more' if more else ''}, {copying.describe(copies)}.")


def show_sample(folder: Path, corpus: Corpus, settings: Settings) -> None:
    try:
        lm = load_language_model(str(folder), "cpu", "float32")  # one sample would not repay making 16-bit copies
    except Error as error:  # train.py may have changed the model after building it
        note(f"There is no sample, since {error}")
        return
    questions = "Validation questions" if len(corpus.val) else "Questions that it was trained on"
    note("\n" + {"text": "A sample:", "lines": "Some samples:", "pairs": f"{questions}:"}[corpus.form])
    started, text = time.perf_counter(), ""
    for piece in sample_of(lm, corpus, settings):
        show(piece, end="")
        text += piece
    show("")
    if corpus.form == "text" and corpus.train.byte_count <= MAX_SEARCHED:
        _say_how_much_is_copied(lm, corpus, settings, text, more=3 if time.perf_counter() - started < 2 else 0)
    arguments = {"text": '"Your opening words"', "lines": '"" --num-samples 20', "pairs": '"Your question"'}
    if lm.tokenizer.has_turns:
        note(f"\nTo chat, and with --system TEXT to give a system prompt: {command('sample', '--model', folder)}")
    else:
        note(f"\nFor more: {command('sample', '--model', folder)} {arguments[corpus.form]}")
