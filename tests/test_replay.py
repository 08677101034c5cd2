"""Training, replayed by a loop that shares no code with it: transformers' GPT-2 and the optimizers' equations."""

import pytest
import torch
from helpers import corpus_of, rows, train
from safetensors.torch import load_file

from gptlet.tokens.order import window_starts

transformers = pytest.importorskip("transformers")
STEPS, BATCH, CONTEXT = 10, 7, 16
# No two values are alike, so that one in the place of another shows.
RECIPE = {
    **{"lr": 0.01, "position_lr": 0.004, "muon_lr": 0.03, "muon_momentum": 0.8, "beta1": 0.85, "beta2": 0.97},
    **{"weight_decay": 0.5, "embedding_decay": 1.5, "warmup": 3, "grad_clip": 1.0, "seed": 5},
}
SHAPE = {"tokenizer": "bytes", "val_fraction": 0, "batch_size": BATCH, "context": CONTEXT, "dropout": 0}


def adamw_update(grad, state, step, recipe):
    beta1, beta2 = recipe["beta1"], recipe["beta2"]
    state["mean"] = beta1 * state.get("mean", 0) + (1 - beta1) * grad
    state["square"] = beta2 * state.get("square", 0) + (1 - beta2) * grad**2
    return state["mean"] / (1 - beta1**step) / ((state["square"] / (1 - beta2**step)).sqrt() + 1e-8)


def muon_update(grad, state, recipe, parts):
    """Newton-Schulz acts on the singular values alone, so here it is applied to those."""
    beta = recipe["muon_momentum"]
    state["momentum"] = beta * state.get("momentum", 0) + (1 - beta) * grad
    updates = []
    for matrix in ((1 - beta) * grad + beta * state["momentum"]).chunk(parts, dim=1):  # (in, out)
        u, s, v = torch.linalg.svd(matrix, full_matrices=False)
        s = s / (s.norm() + 1e-7)
        for _ in range(5):
            s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
        updates.append(u * s @ v * max(1, matrix.shape[1] / matrix.shape[0]) ** 0.5)
    return torch.cat(updates, dim=1)


def replay(start, optimizer, recipe):
    model = transformers.AutoModelForCausalLM.from_pretrained(start).double()
    tokens, weights = corpus_of("book.txt").train, dict(model.named_parameters())
    if recipe.get("freeze_embeddings"):
        del weights["transformer.wte.weight"]
    states, log = {name: {} for name in weights}, []
    for step in range(STEPS):
        starts = window_starts(len(tokens), CONTEXT, BATCH, recipe["seed"], step)
        ids = torch.from_numpy(tokens.windows(starts, CONTEXT + 1))
        loss = -model(ids[:, :-1]).logits.log_softmax(-1).gather(2, ids[:, 1:, None]).mean()
        grads = torch.autograd.grad(loss, list(weights.values()))
        norm = sum(grad.square().sum() for grad in grads).sqrt().item()
        clip = min(1, recipe["grad_clip"] / norm) if recipe["grad_clip"] else 1
        warmup_steps = recipe["warmup"] if recipe["warmup"] >= 1 else recipe["warmup"] * STEPS
        scale = min(1, (step + 1) / warmup_steps, (1 - step / STEPS) / 0.7)
        log.append({"train_loss": loss.item(), "grad_norm": norm, "lr": scale * recipe["lr"]})

        for (name, weight), grad in zip(weights.items(), grads, strict=True):
            if optimizer == "muon" and ".h." in name and weight.ndim == 2:
                lr, update = (
                    recipe["muon_lr"],
                    muon_update(clip * grad, states[name], recipe, 1 + 2 * ("c_attn" in name)),
                )
            else:
                lr = recipe["position_lr" if "wpe" in name else "lr"]
                update = adamw_update(clip * grad, states[name], step + 1, recipe)
            decay = recipe["embedding_decay" if "wte" in name else "weight_decay"] if weight.ndim == 2 else 0
            weight.data -= scale * lr * (update + decay * weight.data)
    return log, weights


def without_key_bias(name, weight):
    """Softmax ignores the keys' bias. So its gradient is rounding error alone, which AdamW magnifies."""
    return weight.view(3, -1)[::2] if name.endswith("c_attn.bias") else weight


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"micro_batch_size": 3, "warmup": 0.25},
        {"micro_batch_size": 2, "grad_clip": 0},
        {"micro_batch_size": 4, "cpu_matmul": "onednn"},
        {"freeze_embeddings": True, "grad_clip": 0},
    ],
    ids=str,
)
def test_losses_and_weights_follow_an_independent_loop(optimizer, changes):
    recipe = RECIPE | changes
    start = train(out="start", steps=1, **SHAPE | recipe | {"lr": 0, "position_lr": 0, "muon_lr": 0})
    run = train(out="run", steps=STEPS, optimizer=optimizer, **SHAPE | recipe)
    log, expected = replay(start, optimizer, recipe)

    norms = [row["grad_norm"] for row in log]
    assert not recipe["grad_clip"] or min(norms) < recipe["grad_clip"] < max(norms)  # some steps clip, and some do not
    for ours, theirs in zip(rows(run), log, strict=True):
        assert {key: ours[key] for key in theirs} == pytest.approx(theirs, rel=2e-4)
    before, after = load_file(start / "model.safetensors"), load_file(run / "model.safetensors")
    assert all(before[name].equal(after[name]) for name in before.keys() - expected.keys())
    for name, weight in expected.items():
        error, moved = (without_key_bias(name, each[name] - weight).norm() for each in (after, before))
        assert error < 1e-3 * moved, name
