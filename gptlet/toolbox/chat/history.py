"""A chat's reply, from the ids that training would have given its messages."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from gptlet.errors import require
from gptlet.sampling.sampler import Sampler
from gptlet.terminal import note
from gptlet.tokens.continuation import Continuation
from gptlet.toolbox.chat.examples import encode_example
from gptlet.toolbox.chat.template import ROLES, Answer, Turn, answer_settings, exchanges
from gptlet.toolbox.models.tokenizer import FullTokenizer, require_embeddings
from gptlet.toolbox.settings import DrawFlags

SHAPE = 'A chat is a list such as [{"role": "user", "content": "Hello"}]. A role is system, user or assistant.'


def turns_of(messages: Any) -> list[Turn]:
    require(isinstance(messages, Iterable) and not isinstance(messages, str | Mapping), SHAPE)
    turns = []
    for number, message in enumerate(messages, start=1):
        has_content = isinstance(message, Mapping) and isinstance(message.get("content"), str)
        require(has_content, f"message {number} has no string as its content. {SHAPE}")
        require(message.get("role") in ROLES.values(), f"the role of message {number} is unknown. {SHAPE}")
        turns.append(Turn(message["role"], message["content"]))
    require(turns and turns[-1].role == "user", "a chat must end with the user's message, for the model to answer.")
    return turns


def prompts_for(turns: list[Turn], tokenizer: FullTokenizer, context: int) -> list[list[int]]:
    """The ids of the chat with less and less of its history, down to none.

    History goes a whole exchange at a time, and a system prompt stays. All but the last are known to fit the context.
    """
    system = turns[:1] if turns[0].role == "system" else []
    turns = turns[len(system) :]
    starts = [i for i in range(1, len(turns)) if turns[i - 1].role == "assistant" and turns[i].role != "assistant"]
    prompts: list[list[int]] = []
    for start in reversed([0, *starts]):
        *earlier, last = exchanges([*system, *turns[start:], Turn("assistant", "")])
        ids = encode_example(earlier, tokenizer)[0].tolist()
        ids += tokenizer.encode_array(last.prompt, special=False).tolist()
        if prompts and len(ids) > context:
            note(f"The oldest turns were dropped, to fit the context of {context:,} tokens.")
            break
        prompts.insert(0, ids)
    return prompts


def reply(
    sampler: Sampler, tokenizer: FullTokenizer, turns: list[Turn], flags: DrawFlags
) -> tuple[Continuation, Iterator[str]]:
    """The reply as it grows, and its pieces."""
    require(tokenizer.form == "pairs", "a chat needs a model that was trained on examples. Use generate.")
    require(not flags.raw, "a chat is always put in the model's template. For raw text, use generate.")
    require(flags.num_samples == 1, "a chat has one reply. For another, ask again.")
    if turns[0].role == "system":
        require(flags.system is None, "this chat has a system message, so leave system= out.")
    elif system := tokenizer.system if flags.system is None else flags.system:
        turns = [Turn("system", system), *turns]
    context = sampler.model.config.context
    prompts = prompts_for(turns, tokenizer, context)
    settings = answer_settings(flags, prompts[-1], context)
    require_embeddings(sampler.model, tokenizer, prompts[0])
    row = Answer(turns[-1].text, prompts[0], settings, tokenizer.allowed, tokenizer.end_ids())
    return row, filter(None, _pieces(sampler, row, prompts))


def _pieces(sampler: Sampler, row: Continuation, prompts: list[list[int]]) -> Iterator[str]:
    """Each time that the context fills, the reply goes on from the next prompt, which has less history."""
    settings, context = row.settings, sampler.model.config.context
    randomness = sampler.randomness(settings.seed)
    for prompt_ids in prompts:
        drawn = len(row.token_ids)
        room = min(settings.max_new_tokens - drawn, context - len(prompt_ids) - drawn + 1)
        if room > 0 and not row.finish:
            row.prompt_ids = prompt_ids
            yield from sampler.extend([row], replace(settings, max_new_tokens=room, min_new_tokens=0), randomness)
