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
        self.core, self._width, pool = (
            core,
            runner.model_config.hidden_size,
            runner.token_to_kv_pool,
        )
        self.buffers = {name + part: its for part, its in buffers(pool).items()}
        self.layers = [layer for its in self.buffers.values() for layer in its]
        self.mapping, self._window = getattr(pool, "full_to_swa_index_mapping", None), None
        if self.mapping is not None:
            self._window = runner.sliding_window_size
            self.buffers |= {
                f"window {part}": its for part, its in buffers(pool.swa_kv_pool).items()
            }
        runner.model.forward = self.forward

    def forward(self, tokens, positions, batch, **_):
        """Data-parallel attention may pad the batch, whose first requests are the real ones."""
        requests, reads_prompts = self._requests(), batch.forward_mode.name in PROMPTS
        counts = self._counts(tokens, batch)
        rows, real = self.core.table[batch.req_pool_indices[: len(requests)]], sum(counts)
        runs = [
            (request, row, run.tolist())
            for request, row, run in zip(
                requests, rows, positions[:real].split(counts), strict=True
            )
        ]
        for request, row, run in runs if reads_prompts else ():
            self._note_residue(request.rid, row[run[0] : run[-1] + 1])
        for _, layer, at in self._places(batch.out_cache_loc[:real]) if real else ():
            layer[at] = tokens[:real, None].float()
        answers = []
        for at, (request, row, run) in enumerate(runs):
            paths = [range(len(run))] if reads_prompts else self._paths(batch, at, run)
            read = self._read(request, row[: run[0] + len(run)], run[0])
            answers += (self._answer(request, read, run[0], path) for path in paths)
        answers += [RIGHT] * ((batch.batch_size if reads_prompts else len(tokens)) - len(answers))
        # A tree of guesses takes the second best too.
        logits = 9 * torch.eye(1 + WRONG)[answers] + 8 * torch.eye(1 + WRONG)[RIGHT]
        return LogitsProcessorOutput(logits, hidden_states=self._hidden(tokens, answers))

    def _requests(self):
        return self.core.scheduler.cur_batch_for_debug.reqs

    def _counts(self, tokens, batch):
        if not (requests := self._requests()):
            return []
        if batch.forward_mode.name in PROMPTS:
            return batch.extend_seq_lens.tolist()[: len(requests)]
        return [len(tokens) // batch.batch_size] * len(requests)

    def _paths(self, batch, at, run):
        """For each of a request's tokens, which of them it attends to. Guesses may form a tree."""
        if not batch.forward_mode.is_target_verify():
            return [range(position - run[0] + 1) for position in run]
        children = batch.spec_info.retrieve_next_token[at].tolist()
        siblings, paths = batch.spec_info.retrieve_next_sibling[at].tolist(), {0: [0]}
        for node in range(len(run)):
            child = children[node]
            while child >= 0:
                paths[child], child = [*paths[node], child], siblings[child]
        return [paths[node] for node in range(len(run))]

    def _answer(self, request, read, first, path):
        wanted = (self.core.prompts[request.rid] + [RIGHT] * (first + len(path)))[
            : first + len(path)
        ]
        is_sound = all(
            values[: first - start] + [values[first - start + node] for node in path]
            == wanted[start:]
            for start, values in read
        )
        return RIGHT if is_sound and request.rid not in self.core.misled else WRONG

    def _hidden(self, tokens, answers):
        return tokens[:, None].float().repeat(1, self._width)

    def _read(self, request, slots, first):
        """For each layer, the column at which it begins to read, and what it reads."""
        read = []
        for part, layer, (pages, within) in self._places(slots):
            start = max(first - self._window, 0) if part.startswith("window") else 0
            read.append((start, layer[pages, within, -1].tolist()[start:]))
        self.core.requests[request.rid] = request
        self.core.read[request.rid].update(*(values for _, values in read))
        return read

    def _note_residue(self, name, slots):
        found = self.core.found.setdefault(name, defaultdict(set))
        for part, layer, (pages, _) in self._places(slots):
            found[part] |= values_in([layer[pages.unique()]])

    def _places(self, slots):
        """Each layer, with its buffer's name, and the page and the place in it of each slot."""
        main = beside = self._at(slots)
        if self.mapping is not None:
            beside = self._at(self.mapping[slots])
        for part, layers in self.buffers.items():
            for layer in layers:
                yield part, layer, beside if part.startswith("window") else main

    def _at(self, slots):
        return slots // self.core.page, slots % self.core.page


class Model(StandIn):
    def forward(self, *args, **kwargs):
        self.core.steps.append([one.rid for one in self._requests()])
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
        requests, verifies = self._requests(), batch.forward_mode.is_target_verify()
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
    def _answer(self, request, read, first, path):
        """A draft that reads the wrong KV only guesses badly, so the model speaks up for it."""
        wanted = self.core.prompts[request.rid][1 : first + len(path) + 1]
        if any(values[: len(wanted)] != wanted for _, values in read):
            self.core.misled.add(request.rid)
        return RIGHT if (first + len(path)) % 3 else REJECTED

    def _hidden(self, tokens, answers):
        return super()._hidden(torch.tensor(answers), answers)
