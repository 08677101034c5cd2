"""From the messages of a chat to the ids that training would have given it."""

from collections.abc import Iterable, Mapping
from typing import Any

from gptlet.errors import require
from gptlet.text.template import Turn, exchanges
from gptlet.tokens.examples import encode_example
from gptlet.tokens.tokenizer import Tokenizer

ROLES = ("system", "user", "assistant")
SHAPE = 'A chat is a list such as [{"role": "user", "content": "Hello"}]'


def turns_of(messages: Any) -> list[Turn]:
    require(isinstance(messages, Iterable) and not isinstance(messages, str | Mapping), f"{SHAPE}.")
    turns = []
    for number, message in enumerate(messages, start=1):
        is_turn = isinstance(message, Mapping) and isinstance(message.get("content"), str)
        require(is_turn, f"message {number} has no string as its content. {SHAPE}.")
        require(message.get("role") in ROLES, f"the role of message {number} must be one of {', '.join(ROLES)}.")
        turns.append(Turn(message["role"], message["content"]))
    require(turns and turns[-1].role == "user", "a chat must end with the user's message, for the model to answer.")
    return turns


def prompts_for(turns: list[Turn], tokenizer: Tokenizer, context: int) -> tuple[list[list[int]], bool]:
    """The ids of the chat with less and less of its history, down to none, and whether the first has all of it.

    History goes a whole exchange at a time, and a system prompt stays. All but the last are known to fit the context.
    """
    system = turns[:1] if turns[0].role == "system" else []
    turns = turns[len(system) :]
    starts = [
        i for i, turn in enumerate(turns) if i == 0 or (turn.role != "assistant" and turns[i - 1].role == "assistant")
    ]
    prompts: list[list[int]] = []
    for start in reversed(starts):
        *earlier, last = exchanges([*system, *turns[start:], Turn("assistant", "")])
        ids = encode_example(earlier, tokenizer)[0].tolist()
        ids += tokenizer.encode_array(last.prompt, special=False).tolist()
        if prompts and len(ids) > context:
            break
        prompts.insert(0, ids)
    return prompts, len(prompts) == len(starts)
