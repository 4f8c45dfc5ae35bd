"""How the watch, in the API process, reaches vLLM's engine cores."""

import secrets
from typing import Any

from vllm import PoolingParams, SamplingParams

from kvseal.engines.launch.self_test import Core, Failed


class Link:
    def __init__(self, engine: Any) -> None:
        self._engine = engine

    async def attach(self) -> list[Core]:
        return [self._core(number, **pool) for number, pool in enumerate(await self.ask("attach"))]

    async def ask(self, call: str) -> list[Any]:
        """`control` has the other end."""
        return list(await self._engine.engine_core.call_utility_all_async(f"kvseal_{call}"))

    async def send(self, core: Core, tokens: list[int], salt: str) -> int | None:
        prompt = {"type": "token", "prompt_token_ids": list(tokens), "cache_salt": salt}
        params = await self._params()
        name = f"kvseal-self-test-{secrets.token_hex(4)}"
        answers = await self._engine.add_request(
            name, prompt, params, data_parallel_rank=core.number
        )
        try:
            while not (answer := await answers.get()).finished:
                pass
        except BaseException:
            await self._engine.abort(name)
            raise
        if getattr(answer, "error", None) or (
            isinstance(params, SamplingParams) and answer.outputs[0].finish_reason == "error"
        ):
            raise Failed("its own request ended in an error")
        return None if params.skip_reading_prefix_cache else answer.num_cached_tokens or 0

    def is_stopping(self, error: Exception) -> bool:
        return bool(self._engine.errored or "shutting down" in str(error).lower())

    def _core(self, number: int, tables: int, block: int, caching: bool) -> Core:
        # A draft head makes vLLM give up the last block of a hit.
        wanted = block * (2 if self._engine.vllm_config.speculative_config else 1) + 1
        room = self._engine.model_config.max_model_len - 1
        caches = bool(tables and caching and wanted <= room)
        return Core(number, wanted if caches else min(8, room), bool(tables), caches)

    async def _params(self) -> Any:
        model = self._engine.model_config
        if model.runner_type == "generate":
            return SamplingParams(max_tokens=1, temperature=0, detokenize=False)
        tasks = await self._engine.get_supported_tasks()
        params = PoolingParams(task=model.get_pooling_task(tasks))
        params.verify(model)
        return params
