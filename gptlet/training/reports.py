"""What a run says: its plan at the start, and at the end what it kept, a sample and what to do next."""

import math
from itertools import chain
from pathlib import Path

import numpy as np

from gptlet.data.preparing import describe
from gptlet.data.shards import Corpus
from gptlet.language_model import LanguageModel, load_language_model
from gptlet.model.folder import weights_metadata
from gptlet.runtime import Runtime
from gptlet.terminal import command, count, note, plural, show, size
from gptlet.training.job import Job
from gptlet.training.metrics import duration, read_rows
from gptlet.training.plan import Plan
from gptlet.training.settings import Settings
from gptlet.training.sizing import affordable_tokens, memory_needs, most_epochs


def announce(plan: Plan, corpus: Corpus, runtime: Runtime, folder: Path) -> None:
    settings, config = plan.settings, plan.config
    resumed = f", {'saved' if settings.dry_run else 'resumed'} at step {plan.state.step:,}" if plan.state else ""
    name = Path(settings.text[0]).name or settings.text[0] if settings.text else "the built-in Python reference"
    if settings.text[1:]:
        name += f" and {len(settings.text) - 1} more"
    scored = ""
    if settings.eval_tokens < len(corpus.val):
        scored = f" ({count(settings.eval_tokens)} held-out tokens are scored)"
    origin = f"{settings.init}, " if settings.init else ""
    passes = math.ceil(settings.batch_size / runtime.world_size / settings.micro_batch_size)
    rates = f"AdamW at {settings.lr:g}"
    if settings.optimizer == "muon":
        rates = f"Muon at {settings.muon_lr:g}, {rates}"
    decay = f"weight decay {settings.weight_decay:g}"
    if settings.embedding_decay not in (None, settings.weight_decay):
        decay += f" ({settings.embedding_decay:g} on embeddings)"
    fixed, each = memory_needs(config, settings, runtime)
    memory = fixed + each * settings.pass_size(runtime.world_size)
    if settings.steps:
        budget, tokens = f"{plural(settings.steps, 'step')}:", float(settings.steps * settings.step_tokens)
    else:
        budget = f"{settings.minutes:g} minute{'' if settings.minutes == 1 else 's'}: roughly"
        tokens = affordable_tokens(settings, len(corpus.train), config.vocab_size, plan.flops)
    epochs, advice = tokens / len(corpus.train), "For more, raise --minutes or --steps."
    if epochs >= most_epochs(settings):
        advice = "More text would help; more time would not."
        if settings.steps:
            advice = "That can teach it the text by heart. With --minutes, the recipe would allow for the repeats."
    elif plan.state and settings.minutes and not settings.init and plan.state.budget != settings.budget:
        advice = "The model keeps its size: with a new --out it would be sized for this budget."

    lines = [
        f"Run      {folder}{resumed}",
        f"Text     {name}: {describe(corpus)}{scored}",
        f"Model    {origin}{count(config.parameter_count)} parameters: {plural(config.n_layer, 'layer')}, "
        f"{plural(config.n_head, 'head')}, width {config.n_embd}, context {config.context}",
        f"Batch    {settings.batch_size} x {settings.context} tokens" + (f", in {passes} passes" if passes > 1 else ""),
        f"Recipe   {rates}, {decay}, dropout {settings.dropout:g}",
        f"Device   {runtime.describe()}, about {size(memory)} for tensors",
        f"Budget   {budget} {count(tokens)} tokens, {epochs:,.2f} epochs. {advice}",
    ]
    if runtime.rank == 0:
        (show if settings.dry_run else note)("\n".join(lines))


def resume_command(job: Job) -> str:
    return "the same torchrun command" if job.runtime.world_size > 1 else command("train", "--out", job.folder)


def report(job: Job) -> None:
    state = job.state
    if job.runtime.rank:
        return
    if not state.finished:
        note(f"Stopped and saved at step {state.step:,}. To go on: {resume_command(job)}")
        return
    if job.schedule.text_is_used_up():
        epochs = round(state.step * job.settings.step_tokens / len(job.corpus.train))
        note(f"Stopped early: after {epochs} epochs the text is used up. More text would help; more time would not.")

    trained, best = f"Trained {plural(state.step, 'step')} in {duration(state.seconds)}.", weights_metadata(job.folder)
    if "val_loss" not in best:
        note(f"{trained} {job.folder} keeps the last model.")
        return
    step, loss, bits = int(best["step"]), float(best["val_loss"]), float(best["val_bits_per_byte"])
    kept = f"the best model, from step {step:,}: held-out loss {loss:.3f}, {bits:.3f} bits per byte"
    note(f"{trained}\n{job.folder} keeps {kept}.")
    for before in (row["val_loss"] for row in read_rows(job.folder)[:1] if row["step"] == 0):
        note(f"Held-out loss was {before:.3f} before fine-tuning, and is {loss:.3f} after.")
    if step == 0:
        note("Nothing improved on the original: try a lower --lr, or more text.")


def opening_words(corpus: Corpus, settings: Settings) -> str:
    """Left to itself, a fine-tuned model starts as it learned to before. So give it a few words."""
    if not settings.init:
        return ""
    ids = (corpus.val if len(corpus.val) else corpus.train).windows(np.array([1]), 12)[0]
    text = corpus.tokenizer.decode(ids).split(corpus.tokenizer.end_token)[0]
    return text.rpartition(" ")[0].strip()


def sample_of(job: Job) -> str:
    """From the model as it stands."""
    model, opening = LanguageModel(job.model, job.corpus.tokenizer), opening_words(job.corpus, job.settings)
    return opening + model.generate(opening, max_new_tokens=100, seed=job.settings.seed)[0].text


def show_sample(folder: Path, opening: str, seed: int) -> None:
    model = load_language_model(folder, "cpu", "auto", compile=False)
    note("\nA sample:")
    for piece in chain([opening], model.stream(opening, max_new_tokens=120, seed=seed, stop="\n" * 6)):
        show(piece, end="")
    show("")
    note(f'\nFor more: {command("sample", "--model", folder)} "Your opening words"')
