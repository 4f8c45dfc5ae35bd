"""An SGLang plugin, for the tests alone: in plain torch, kernels that this build lacks.

With them, SGLang's own code drafts tokens and verifies them, with overlap on, and HiCache
copies MLA's and an indexer's pages. With MAPPED_WINDOWS, torch's attention can read a window pool.
"""

import copy
import ctypes
import functools
import os
from types import SimpleNamespace

import torch

# Qwen2-VL's processor imports Qwen3.5, which looks these up.
NAMED_ONLY = (
    *("sigmoid_mul", "qk_gemma_rmsnorm", "qk_gemma_rmsnorm_with_gate"),
    "qkvzba_split_reshape_cat_contiguous",
)


def register():
    import sgl_kernel
    from sglang.srt.mem_cache.pool_host import dsa, mamba, mha, mla

    sgl_kernel.register()
    mla.transfer_kv_direct = dsa.transfer_kv_direct = mha.transfer_kv_direct
    _page_first(mha, mamba)
    _speculation()
    _draft_attention()
    _latent_attention()
    if "MAPPED_WINDOWS" in os.environ:
        _mapped_windows()
    for name in NAMED_ONLY:
        setattr(torch.ops.sgl_kernel, f"fused_{name}_cpu", None)


def _page_first(*modules):
    """The host's side of each copy is by page, and then by layer."""

    def pages(layer, slots, size):
        return layer.unflatten(0, (-1, size)), slots[::size] // size

    def back_up(src_ptrs, dst_ptrs, src_indices, dst_indices, page_size):
        for at, layer in enumerate(src_ptrs):
            buffer, number = divmod(at, len(src_ptrs) // len(dst_ptrs))
            device, own = pages(layer, src_indices, page_size)
            dst_ptrs[buffer][dst_indices[::page_size] // page_size, number] = device[own]

    def load(src_ptrs, dst_ptrs, src_indices, dst_indices, layer_id, page_size):
        for host, layer in zip(src_ptrs, dst_ptrs, strict=True):
            device, own = pages(layer, dst_indices, page_size)
            device[own] = host[src_indices[::page_size] // page_size, layer_id]

    for module in modules:
        module.transfer_kv_all_layer_direct_lf_pf = back_up
        module.transfer_kv_per_layer_direct_pf_lf = load


def _speculation():
    from sglang.kernels.ops.kvcache import cache_move
    from sglang.kernels.ops.speculative import cache_locs, eagle, spec_tree
    from sglang.srt.arg_groups import speculative_hook
    from sglang.srt.managers import overlap_utils
    from sglang.srt.mem_cache import allocation

    allocation.assign_req_to_token_pool_cpu = _write_rows
    cache_locs.assign_extend_cache_locs_cpu = _read_rows
    cache_locs.assign_draft_cache_locs_contiguous_cpu = _read_ahead
    cache_move.copy_all_layer_kv_cache_cpu = _copy_slots
    eagle.fill_accept_out_cache_loc_cpu = _accepted_slots
    eagle.fill_bonus_tokens_cpu = _last_accepted
    spec_tree.sgl_build_tree_kernel_efficient_cpu = _build_tree
    spec_tree.sgl_verify_tree_greedy_cpu = _verify_tree
    overlap_utils.gather_spec_extras = lambda rows, *tables: [
        None if table is None else table[rows] for table in tables
    ]
    speculative_hook._disable_overlap_schedule_for_cpu = lambda _: None
    speculative_hook._handle_eagle_family = functools.partial(
        _in_any_pages, speculative_hook._handle_eagle_family
    )
    torch.Tensor.pin_memory = lambda tensor: tensor
    torch.Tensor.record_stream = torch.cuda.synchronize = lambda *_: None


def _write_rows(rows, table, starts, stops, slots, _):
    runs = slots.split((stops - starts).tolist())
    for row, start, stop, run in zip(rows, starts, stops, runs, strict=True):
        table[row, start:stop] = run


def _read_rows(rows, table, starts, stops, slots, _):
    runs = zip(rows, starts, stops, strict=True)
    found = torch.cat([table[row, start:stop] for row, start, stop in runs])
    slots[: len(found)] = found


def _read_ahead(rows, table, lengths, slots, width, branches, steps):
    _read_rows(rows, table, lengths, lengths + branches * steps, slots, width)


def _last_accepted(tokens, counts, last, width):
    last[:] = tokens.view(-1, width)[torch.arange(len(counts)), counts - 1]


def _accepted_slots(accepted, slots, packed):
    own = slots[accepted[accepted >= 0]]
    packed[: len(own)] = own


def _copy_slots(addresses, strides, targets, sources):
    for address, stride in zip(addresses.tolist(), strides.tolist(), strict=True):
        rows = [ctypes.string_at(address + slot * stride, stride) for slot in sources.tolist()]
        for slot, row in zip(targets.tolist(), rows, strict=True):
            ctypes.memmove(address + slot * stride, row, stride)


def _build_tree(parents, chosen, lengths, mask, positions, nodes, children, siblings, topk, *more):
    """It leaves the mask alone: torch's attention takes none, and so can verify only a chain."""
    nodes[:] = torch.arange(nodes.numel()).view_as(nodes)
    for at, (guesses, its) in enumerate(zip(chosen.tolist(), parents.tolist(), strict=True)):
        above = [1 + guesses.index(its[one // topk]) if one >= topk else 0 for one in guesses]
        depths = [0]
        for parent in above:
            depths.append(depths[parent] + 1)
        positions.view_as(nodes)[at] = lengths[at] + torch.tensor(depths)
        for node, parent in reversed(list(enumerate(above, 1))):
            siblings[at, node], children[at, parent] = int(children[at, parent]), node


def _verify_tree(predicts, accept_index, accept_token_num, candidates, target_predict, **tree):
    nodes, children, siblings = (
        tree[f"retrive_{name}"].tolist() for name in ("index", "next_token", "next_sibling")
    )
    for at, (guesses, wanted) in enumerate(
        zip(candidates.tolist(), target_predict.tolist(), strict=True)
    ):
        path, node = [0], children[at][0]
        while node >= 0:
            is_right = guesses[node] == wanted[path[-1]]
            path += [node] * is_right
            node = (children if is_right else siblings)[at][node]
        accept_token_num[at] = len(path) - 1
        for depth, node in enumerate(path):
            accept_index[at, depth], predicts[nodes[at][node]] = nodes[at][node], wanted[node]


def _in_any_pages(handle, settings):
    """SGLang's last check is that its own kernels can verify a tree in pages."""
    try:
        handle(settings)
    except ValueError as error:
        if "with page_size > 1 is only supported" not in str(error):
            raise


def _draft_attention():
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend as Native
    from sglang.srt.speculative.draft_utils import DraftBackendFactory

    extend = Native.forward_extend

    def extend_or_verify(backend, q, k, v, layer, batch, **more):
        if batch.forward_mode.is_target_verify():
            batch, width = copy.copy(batch), batch.spec_info.draft_token_num
            batch.extend_prefix_lens, batch.seq_lens = batch.seq_lens, batch.seq_lens + width
            batch.extend_seq_lens = torch.full_like(batch.seq_lens, width)
        return extend(backend, q, k, v, layer, batch, **more)

    class Step(Native):
        def forward_decode(self, q, k, v, layer, batch, **more):
            batch = copy.copy(batch)
            batch.seq_lens = batch.positions + 1
            return super().forward_decode(q, k, v, layer, batch, **more)

    class Steps:
        def __init__(self, factory):
            runner, steps = factory.draft_model_runner, factory.speculative_num_steps
            self.attn_backends = [Step(runner) for _ in range(steps - 1)]

        def init_forward_metadata(self, batch):
            pass

    Native.forward_extend = extend_or_verify
    Native.get_cpu_graph_seq_len_fill_value = lambda _: 1  # data-parallel attention pads with it
    DraftBackendFactory.create_decode_backend = lambda factory: Steps(factory)
    DraftBackendFactory.create_draft_extend_backend = lambda factory: None


def _mapped_windows():
    """Look a window layer's slots up as the GPU's kernels do, and tell kvseal that it is so."""
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend as Native

    from kvseal.engines.sglang.settings import WINDOW_KERNELS

    def attend(backend, forward, q, k, v, layer, *args, **more):
        pool = backend.token_to_kv_pool
        if pool.layers_mapping[layer.layer_id][1]:
            table = pool.translate_loc_from_full_to_swa(backend.req_to_token_pool.req_to_token)
            backend = copy.copy(backend)
            backend.req_to_token_pool = SimpleNamespace(req_to_token=table)
        return forward(backend, q, k, v, layer, *args, **more)

    for name in ("forward_extend", "forward_decode"):
        setattr(Native, name, functools.partialmethod(attend, getattr(Native, name)))
    WINDOW_KERNELS.add("torch_native")


def _latent_attention():
    """torch's back end reads the pool, so it cannot take MLA's short cut for a new prompt."""
    from sglang.srt.models.deepseek_common import attention_backend_handler as handlers

    latent = handlers.AttnForwardMethod.MLA
    handlers.AttentionBackendRegistry.register("torch_native", lambda *_: latent)
