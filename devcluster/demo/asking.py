"""Sending a long prompt through the official client, and seeing whether it hit a cache."""

import itertools
import random
import time
from dataclasses import dataclass, field
from typing import Any

from openai import OpenAI

WORDS = ("merger", "salary", "patent", "lawsuit", "diagnosis", "invoice", "audit", "contract")


def long_prompt(words: int = 900) -> str:
    """Another each time, so that nothing has it cached."""
    return " ".join(random.choices(WORDS, k=words))  # noqa: S311


@dataclass(frozen=True)
class Answer:
    text: str
    prompt_tokens: int
    cached_tokens: int
    first_token_seconds: float


@dataclass(frozen=True)
class Tenant:
    url: str
    key: str = field(repr=False)
    model: str = "chat"

    def client(self) -> OpenAI:
        # A retry would hide a failed request.
        return OpenAI(base_url=self.url, api_key=self.key, max_retries=0, timeout=300)

    def ask(self, *turns: str) -> Answer:
        """The user's turns, with the model's answers between them."""
        roles = itertools.cycle(("user", "assistant"))
        messages: Any = [{"role": next(roles), "content": turn} for turn in turns]
        with self.client() as client:
            completions, started = client.chat.completions, time.perf_counter()
            stream = completions.create(
                model=self.model,
                messages=messages,
                max_tokens=4,
                temperature=0,
                stream=True,
                stream_options={"include_usage": True},
            )
            chunks = [(time.perf_counter() - started, chunk) for chunk in stream]
        said = [(at, chunk.choices[0].delta.content) for at, chunk in chunks if chunk.choices]
        usage = next(chunk.usage for _, chunk in chunks if chunk.usage)
        details = usage.prompt_tokens_details
        return Answer(
            text="".join(text or "" for _, text in said),
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=(details and details.cached_tokens) or 0,
            first_token_seconds=next((at for at, text in said if text), said[-1][0]),
        )

    def complete(self, prompt: str, max_tokens: int = 8) -> str:
        """For a model that has no chat template."""
        with self.client() as client:
            done = client.completions.create(
                model=self.model, prompt=prompt, max_tokens=max_tokens, temperature=0
            )
        return done.choices[0].text
