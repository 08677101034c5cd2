"""What a run says when it ends: what it kept, a sample, and what to do next."""

from itertools import chain
from pathlib import Path

import numpy as np

from gptlet.data.shards import Corpus
from gptlet.language_model import load_language_model
from gptlet.model.folder import weights_metadata
from gptlet.terminal import command, note, plural, show
from gptlet.training.job import Job
from gptlet.training.metrics import duration, read_rows
from gptlet.training.settings import Settings
from gptlet.training.sizing import most_epochs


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
        epochs = most_epochs(job.settings)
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


def show_sample(folder: Path, opening: str, seed: int) -> None:
    model = load_language_model(folder, "cpu", "auto", compile=False)
    note("\nA sample:")
    for piece in chain([opening], model.stream(opening, max_new_tokens=120, seed=seed, stop="\n" * 6)):
        show(piece, end="")
    show("")
    note(f'\nFor more: {command("sample", "--model", folder)} "Your opening words"')
