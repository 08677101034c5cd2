"""What a run says: its plan at the start, and at the end what it kept, a sample and what to do next."""

import math
from collections import Counter
from itertools import islice
from pathlib import Path

from torch import nn
from torch.optim import Optimizer

from gptlet.data.corpus import Corpus
from gptlet.data.preparing import describe
from gptlet.formats.tensors import weights_metadata
from gptlet.model.gpt import GPT
from gptlet.parsing import flag
from gptlet.run.budget import Budget
from gptlet.run.checkpoint import optimizers_in
from gptlet.run.folders import DEFAULTS
from gptlet.run.metrics import read_rows
from gptlet.run.plan import Plan
from gptlet.run.saver import Saver
from gptlet.runtime import Runtime
from gptlet.settings import MODEL_OPTIONS, Settings
from gptlet.terminal import command, count, duration, note, plural, show, size
from gptlet.training.recipe import affordable_tokens, most_epochs


def _recipe(settings: Settings, optimizer: Optimizer | None) -> str:
    """Of the optimizer that train.py made, if it has been made."""
    rates = [f"Muon at {settings.muon_lr:g}"] * (settings.optimizer == "muon") + [f"AdamW at {settings.lr:g}"]
    decay = settings.weight_decay
    embedding_decay: float | None = settings.embedding_decay
    if optimizer:
        each = optimizers_in(optimizer)[::-1]
        rates = [f"{type(one).__name__} at {float(one.param_groups[0]['lr']):g}" for one in each]
        decay, embedding_decay = each[0].defaults.get("weight_decay", 0), optimizer.param_groups[0].get("weight_decay")
    on_embeddings = "" if embedding_decay in (None, decay) else f" ({embedding_decay:g} on embeddings)"
    extras = ", embeddings frozen" if settings.freeze_embeddings else ""
    extras += f", after {plural(settings.bigram_steps, 'bigram step')}" if settings.bigram_steps else ""
    return f"{', '.join(rates)}, weight decay {decay:g}{on_embeddings}, dropout {settings.dropout:g}{extras}"


def announce(plan: Plan, corpus: Corpus, runtime: Runtime, folder: Path, optimizer: Optimizer | None = None) -> None:
    settings, config = plan.settings, plan.config
    resumed = f", {'saved' if settings.dry_run else 'resumed'} at step {plan.state.step:,}" if plan.state else ""
    name = Path(settings.text[0]).name or settings.text[0] if settings.text else "the built-in Python reference"
    if settings.text[1:]:
        name += f" and {len(settings.text) - 1} more"
    scored = ""
    if settings.eval_tokens < len(corpus.val):
        scored = f" ({count(settings.eval_tokens)} held-out tokens are scored)"
    length = corpus.sequence_length(settings.context)
    rows = (
        f"x {settings.context} tokens" if corpus.form == "text" else f"{corpus.form} of {length:.0f} tokens on average"
    )
    origin = f"{settings.init}, " if settings.init else ""
    passes = math.ceil(settings.batch_size / runtime.world_size / settings.micro_batch_size)
    changed = [name for name in MODEL_OPTIONS if getattr(config, name) != DEFAULTS[name]]
    options = "".join(f", {name}={getattr(config, name)}" for name in changed)
    if settings.steps:
        budget, tokens = f"{plural(settings.steps, 'step')}:", float(settings.steps * settings.batch_size * length)
    else:
        budget = f"{settings.minutes:g} minute{'' if settings.minutes == 1 else 's'}: roughly"
        tokens = affordable_tokens(settings, len(corpus.train), config.vocab_size, plan.flops)
    epochs, advice = tokens / len(corpus.train), "For more, raise --minutes or --steps."
    if epochs >= most_epochs(settings):
        advice = "More text would help; more time would not."
        if settings.steps:
            advice = "That can teach it the text by heart. More text would help; more steps would not."
    elif plan.state and settings.minutes and not settings.init and plan.state.budget != settings.budget:
        advice = "The model keeps its size: with a new --out it would be sized for this budget."

    library = ", by oneDNN" if settings.cpu_matmul == "onednn" and runtime.device.type == "cpu" else ""
    lines = [
        f"Run      {folder}{resumed}",
        f"Text     {name}: {describe(corpus)}{scored}",
        f"Model    {origin}{count(plan.parameter_count)} parameters: {plural(config.n_layer, 'layer')}, "
        f"{plural(config.n_head, 'head')}, width {config.n_embd}, context {config.context}{options}",
        f"Batch    {settings.batch_size} {rows}" + (f", in {passes} passes" if passes > 1 else ""),
        f"Recipe   {_recipe(settings, optimizer)}",
        f"Device   {runtime.describe()}{library}, about {size(plan.memory)} for tensors",
        f"Budget   {budget} {count(tokens)} tokens, {epochs:,.2f} epochs. {advice}",
    ]
    if runtime.rank == 0:
        (show if settings.dry_run else note)("\n".join(lines))


def note_if_initialized(model: GPT) -> None:
    """Call this before `initialize`, which would silently replace a start that __init__ chose."""
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))  # 2 if it is tied
    for name, layer in model.named_modules():
        if type(layer) in (nn.Linear, nn.Embedding) and layer.weight.numel() >= 256 and uses[layer.weight] == 1:
            torchs_own = (3 * layer.in_features) ** -0.5 if isinstance(layer, nn.Linear) else 1
            if not 0.8 < layer.weight.std().item() / torchs_own < 1.25:
                note(f"initialize() in gpt.py replaces the start that __init__ gives {name}. Set it there instead.")
                return


def note_unused_flags(plan: Plan, optimizer: Optimizer) -> None:
    """An optimizer that train.py makes for itself may not look at the settings."""
    groups = optimizer.param_groups
    for name in ("lr", "weight_decay"):
        if name in plan.metadata.get("given", ()) and all(g.get(name) != getattr(plan.settings, name) for g in groups):
            note(f"{flag(name)} has no effect, since the optimizer in train.py is not given settings.{name}.")


def note_if_edited(saver: Saver) -> None:
    if not saver.can_be_loaded:
        note("train.py has changed what the model computes, so only such code can load it. Edit gptlet/model/ instead.")
    elif not saver.activation:
        note("This model is not GPT-2 any more. Its folder will say so, and only this code will run it.")


def resume_command(folder: Path, runtime: Runtime) -> str:
    return "the same torchrun command" if runtime.world_size > 1 else command("train", "--out", folder)


def report(budget: Budget, folder: Path) -> None:
    state = budget.state
    if budget.runtime.rank:
        return
    if not state.finished:
        note(f"Stopped and saved at step {state.step:,}. To go on: {resume_command(folder, budget.runtime)}")
        return
    if budget.text_is_used_up():
        epochs = round(state.step * budget.step_tokens / budget.text_tokens)
        note(f"Stopped early: after {epochs} epochs the text is used up. More text would help; more time would not.")

    trained, best = f"Trained {plural(state.step, 'step')} in {duration(state.seconds)}.", weights_metadata(folder)
    if "val_loss" not in best:
        note(f"{trained} {folder} keeps the last model.")
        return
    step, loss, bits = int(best["step"]), float(best["val_loss"]), float(best.get("val_bits_per_byte", "nan"))
    kept = f"the best model, from step {step:,}: held-out loss {loss:.3f}, {bits:.3f} bits per byte"
    note(f"{trained}\n{folder} keeps {kept}.")
    for before in (row["val_loss"] for row in islice(read_rows(folder), 1) if row["step"] == 0):
        note(f"Held-out loss was {before:.3f} before fine-tuning, and is {loss:.3f} after.")
    if step == 0:
        note("Nothing improved on the original: try a lower --lr, or more text.")
