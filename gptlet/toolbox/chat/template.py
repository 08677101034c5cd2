"""How a conversation is put to a model. That takes no new tokens."""

import json
from dataclasses import replace
from typing import NamedTuple

from gptlet.errors import require
from gptlet.settings import DrawSettings
from gptlet.tokens.continuation import Continuation

ROLES = {  # by the names that files give them
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
}


class Turn(NamedTuple):
    role: str  # system, user or assistant
    text: str
    scored: bool = False  # whether the model learns to write it


class Exchange(NamedTuple):
    """End-of-text follows the answer. Only those two can be scored."""

    prompt: str
    answer: str
    scored: bool = True


def exchanges(turns: list[Turn]) -> list[Exchange]:
    """The space after A: goes with the answer, since tokens carry theirs in front."""
    found, prompt = [], ""
    for turn in turns:
        if turn.role == "assistant":
            found.append(Exchange(prompt + "A:", " " + turn.text, turn.scored))
            prompt = ""
        elif turn.role == "user":
            prompt += f"Q: {turn.text}\n"
        else:
            prompt += f"{turn.text}\n"
    return found


def chat_template(system: str) -> str:
    """`exchanges`, for transformers and llama.cpp. `system` goes first in a chat that has no system turn of its own."""
    opening = ""
    if system:
        literal = json.dumps(system + "\n", ensure_ascii=False)  # Jinja reads a JSON string as that string
        opening = "{% if messages[0]['role'] != 'system' %}{{ " + literal + " }}{% endif %}"
    return opening + (
        "{% for message in messages %}"
        "{% if message['role'] == 'assistant' %}{{ 'A: ' + message['content'] + eos_token }}"
        "{% elif message['role'] == 'user' %}{{ 'Q: ' + message['content'] + '\\n' }}"
        "{% else %}{{ message['content'] + '\\n' }}{% endif %}"
        "{% endfor %}"
        "{% if add_generation_prompt %}{{ 'A:' }}{% endif %}"
    )


def ask(question: str, system: str) -> str:
    opening = [Turn("system", system)] if system else []
    return exchanges([*opening, Turn("user", question), Turn("assistant", "")])[0].prompt


def question_in(prompt: str, system: str) -> str:
    """To show. A system prompt other than the usual one, `system`, goes before it in brackets."""
    own_system, _, question = prompt.removeprefix(f"{system}\n").removesuffix("\nA:").partition("Q: ")
    return f"[{own_system.strip()}] {question}" if own_system else question


class Answer(Continuation):
    """A sample that follows the template's A:, whose space is no part of it."""

    def bytes_of(self, token: int) -> bytes:
        data = super().bytes_of(token)
        return data if self.token_ids else data.removeprefix(b" ")

    def with_prompt(self) -> str:
        return f"Q: {self.prompt:.400}\nA: {self.sample().text}"


def answer_settings(settings: DrawSettings, question_ids: list[int], context: int) -> DrawSettings:
    """A text goes on past the context. An answer ends there, since it would lose sight of its question."""
    length = len(question_ids)
    require(length < context, f"{length:,} tokens leave no room for an answer in a context of {context:,}. Use fewer.")
    most = min(settings.max_new_tokens, context - length + 1)
    return replace(settings, max_new_tokens=most, min_new_tokens=min(most, settings.min_new_tokens))
