"""A "model" whose KV is its tokens, in every byte of each of SGLang's real buffers.

It answers RIGHT if its row led it to its own KV in all of them, and WRONG if it did not. A draft's
KV for a token is the token that follows, and one of its guesses in three is REJECTED.
"""

from collections import defaultdict

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput

REJECTED, RIGHT, WRONG = 6, 7, 8
PROMPTS = ("EXTEND", "MIXED")


def buffers(pool):
    """All of a pool's memory, by page and by slot in that page. It asks nothing of kvseal."""
    size, pool = pool.page_size, getattr(pool, "full_kv_pool", pool)
    if hasattr(pool, "k_buffer"):
        layers = {"keys": pool.k_buffer, "values": pool.v_buffer}
    else:
        layers = {"latents": pool.kv_buffer}
    found = {
        name: [one.flatten(1).view(torch.float32).unflatten(0, (-1, size)) for one in its]
        for name, its in layers.items()
    }
    if index := getattr(pool, "index_key_cache", None):
        # A page of the index has all its keys, and then all their scales.
        pages = [one.view(torch.float32) for one in index.buffer if len(one)]
        found["index keys"] = [one[:, :-size].unflatten(1, (size, -1)) for one in pages]
        found["index scales"] = [one[:, -size:].unflatten(1, (size, -1)) for one in pages]
    return found


def values_in(tensors):
    return {value for one in tensors for value in one.unique_consecutive().tolist()} - {0}


class StandIn:
    states, scratch = {}, ()

    def __init__(self, core, runner, name=""):
        self.core, self._width = core, runner.model_config.hidden_size
        self.buffers = {name + part: its for part, its in buffers(runner.token_to_kv_pool).items()}
        self.layers = [layer for its in self.buffers.values() for layer in its]
        runner.model.forward = self.forward

    def forward(self, tokens, positions, batch, **_):
        requests = self.core.scheduler.cur_batch_for_debug.reqs
        counts, reads_prompts = self._counts(tokens, batch), batch.forward_mode.name in PROMPTS
        rows = self.core.table[batch.req_pool_indices]
        runs = list(zip(requests, rows, positions.split(counts), strict=True))
        for request, row, run in runs if reads_prompts else ():
            self._note_residue(request.rid, row[run[0] : run[-1] + 1])
        for layer in self.layers:
            layer[self._at(batch.out_cache_loc)] = tokens[:, None].float()
        answers = [
            self._answer(request, self._read(request, row[: position + 1]))
            for request, row, run in runs
            for position in run[-1 if reads_prompts else 0 :].tolist()
        ]
        logits = torch.eye(1 + WRONG)[answers]
        return LogitsProcessorOutput(logits, hidden_states=self._hidden(tokens, answers))

    def _counts(self, tokens, batch):
        if batch.forward_mode.name in PROMPTS:
            return batch.extend_seq_lens.tolist()
        return [len(tokens) // batch.batch_size] * batch.batch_size

    def _answer(self, request, read):
        wanted = (self.core.prompts[request.rid] + [RIGHT] * len(read[0]))[: len(read[0])]
        is_sound = read == [wanted] * len(read) and request.rid not in self.core.misled
        return RIGHT if is_sound else WRONG

    def _hidden(self, tokens, answers):
        return tokens[:, None].float().repeat(1, self._width)

    def _read(self, request, slots):
        read = [layer[*self._at(slots), -1].tolist() for layer in self.layers]
        self.core.requests[request.rid] = request
        self.core.read[request.rid].update(*read)
        return read

    def _note_residue(self, name, slots):
        pages, found = (
            self._at(slots)[0].unique(),
            self.core.found.setdefault(name, defaultdict(set)),
        )
        for part, layers in self.buffers.items():
            found[part] |= values_in(layer[pages] for layer in layers)

    def _at(self, slots):
        return slots // self.core.page, slots % self.core.page


class Model(StandIn):
    def forward(self, *args, **kwargs):
        self.core.steps.append([one.rid for one in self.core.scheduler.cur_batch_for_debug.reqs])
        return super().forward(*args, **kwargs)


class Hybrid(Model):
    """Its recurrent state is the last token that it has read."""

    def __init__(self, core, runner):
        super().__init__(core, runner)
        self._rows = runner.req_to_token_pool
        self._cache = cache = self._rows.mamba_pool.mamba_cache
        self.states = {"convolution": list(cache.conv[0]), "recurrent": list(cache.temporal)}
        self._states = [cache.conv[0], cache.temporal]
        self.scratch = []
        if hasattr(cache, "intermediate_ssm"):
            self.scratch = [cache.intermediate_conv_window[0], cache.intermediate_ssm]
        runner.attn_backend.update_mamba_state_after_mtp_verify = self._commit

    def forward(self, tokens, positions, batch, **more):
        self._slots = self._rows.get_mamba_indices(batch.req_pool_indices).long()
        requests, verifies = (
            self.core.scheduler.cur_batch_for_debug.reqs,
            batch.forward_mode.is_target_verify(),
        )
        counts = self._counts(tokens, batch)
        runs = zip(
            requests, self._slots, tokens.split(counts), positions.split(counts), strict=True
        )
        for at, (request, slot, run, (start, *_)) in enumerate(runs):
            self._check(request, slot, int(start))
            if verifies:
                for scratch in self.scratch:
                    scratch[:, at] = run.view(-1, 1, *[1] * (scratch.dim() - 4))
                continue
            self._write(slot, run[-1])
            if batch.mamba_track_mask is not None and batch.mamba_track_mask[at]:
                is_prompt = batch.forward_mode.name in PROMPTS
                end = batch.mamba_track_seqlens[at] // 64 * 64 - start if is_prompt else 1
                self._write(batch.mamba_track_indices[at], run[end - 1])
        return super().forward(tokens, positions, batch, **more)

    def _check(self, request, slot, computed):
        read = values_in(one[:, slot] for one in self._states)
        self.core.read[request.rid] |= read
        history = self.core.prompts[request.rid] + [RIGHT] * computed
        if read != set(history[:computed][-1:]):
            self.core.misled.add(request.rid)
        if computed == 0:
            found = self.core.found.setdefault(request.rid, defaultdict(set))
            slots = request.kv.mamba_ping_pong_track_buffer
            for name, layers in self.states.items():
                found[name] |= values_in(layer[slots] for layer in layers)

    def _commit(self, last_correct_step_indices, mamba_track_indices, mamba_steps_to_track, **_):
        guesses = self.scratch[1][0].flatten(2)[:, :, 0]
        for at, slot in enumerate(self._slots):
            self._write(slot, guesses[at, last_correct_step_indices[at]])
            if mamba_steps_to_track is not None and mamba_steps_to_track[at] >= 0:
                self._write(mamba_track_indices[at], guesses[at, mamba_steps_to_track[at]])

    def _write(self, slot, token):
        for state in self._states:
            state[:, slot] = token


class Draft(StandIn):
    def _answer(self, request, read):
        """A draft that reads the wrong KV only guesses badly, so the model speaks up for it."""
        wanted = self.core.prompts[request.rid][1 : len(read[0]) + 1]
        if any(one[: len(wanted)] != wanted for one in read):
            self.core.misled.add(request.rid)
        return RIGHT if len(read[0]) % 3 else REJECTED

    def _hidden(self, tokens, answers):
        return super()._hidden(torch.tensor(answers), answers)
