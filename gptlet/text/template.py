"""What marks the end of a document, and how a question is put to a model. That takes no new tokens."""

from typing import NamedTuple

END_OF_TEXT = "<|endoftext|>"
# `exchanges`, for transformers and llama.cpp.
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message['role'] == 'assistant' %}{{ 'A: ' + message['content'] + eos_token }}"
    "{% elif message['role'] == 'user' %}{{ 'Q: ' + message['content'] + '\\n' }}"
    "{% else %}{{ message['content'] + '\\n' }}{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'A:' }}{% endif %}"
)


class Exchange(NamedTuple):
    """End-of-text follows the answer. Only those two are scored."""

    prompt: str
    answer: str


def exchanges(turns: list[tuple[str, str]]) -> list[Exchange]:
    """From (role, content) turns. The space after A: goes with the answer, since tokens carry theirs in front."""
    found, prompt = [], ""
    for role, content in turns:
        if role == "assistant":
            found.append(Exchange(prompt + "A:", " " + content))
            prompt = ""
        else:
            prompt += f"Q: {content}\n" if role == "user" else f"{content}\n"
    return found


def ask(question: str) -> str:
    return exchanges([("user", question), ("assistant", "")])[0].prompt


def question_in(prompt: str) -> str:
    return prompt.removeprefix("Q: ").removesuffix("\nA:")
