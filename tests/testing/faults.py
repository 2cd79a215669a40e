"""Faults planted in the `torch` backend. Each is listed under a case that must catch it."""

from dataclasses import replace

import numpy as np
import torch

from modeling.attention import Backend, Capture, ForwardBatch, LayerState, PageTable, Plan, copied, matched, rebound
from modeling.attention.backends.reference import TorchBackend
from modeling.testing.cases import map_tensors


class Planted(TorchBackend):
    """Right, until it is given a hook: a function from a value and its context to the value that is used instead."""

    def __init__(self, **hooks):
        super().__init__()
        self.hooks, self.memory = hooks, {}

    def hooked(self, name, value, *context):
        return self.hooks[name](value, *context) if name in self.hooks else value

    def plan(self, spec, batch, into=None):
        spec = self.hooked("spec", spec, batch)
        batch = self.hooked("batch", batch, self.memory)
        return self.hooked("plan", {"spec": spec, "batch": batch, "plan": super().plan(spec, batch)}, self.memory)

    def run(self, spec, inputs, state, plan):
        state = self.hooked("state", state, plan)
        out = super().run(plan["spec"], self.hooked("inputs", inputs, plan), state, plan["plan"])
        return self.hooked("out", out, inputs, state, plan["batch"])


def misreads(when=lambda batch: True, **changes):
    def change(spec, batch):
        new = {name: f(getattr(spec, name)) for name, f in changes.items() if getattr(spec, name, None)}
        return replace(spec, **new) if when(batch) else spec

    return Planted(spec=change)


def rotary(**changes):
    return misreads(rotary=lambda rope: replace(rope, **changes))


def as_if_contiguous(name):
    def change(inputs, plan):
        x = getattr(inputs, name)
        return inputs._replace(**{name: x.as_strided(x.shape, torch.empty(x.shape).stride())})

    return Planted(inputs=change)


def keeps_from_the_first_layer(name):
    return Planted(
        inputs=lambda x, plan: x._replace(**{name: plan.setdefault(name, map_tensors(torch.clone, getattr(x, name)))})
    )


def keeps_for_each_layer(name):
    """As if it had converted a weight once, which `update_weights` or an adapter then changes."""
    kept = {}
    return Planted(
        state=lambda state, plan: plan.update(layer=state.layer) or state,
        inputs=lambda x, plan: x._replace(**{name: kept.setdefault(plan["layer"], getattr(x, name).clone())}),
    )


def remembers(key):
    return Planted(plan=lambda plan, memory: memory.setdefault(key(plan["spec"], plan["batch"]), plan))


def after(action):
    return Planted(out=lambda out, inputs, state, batch: (action(inputs, state, batch), out)[1])


def changes_batch(change):
    return Planted(batch=lambda batch, memory: replace(batch, **change(batch)))


def changes_table(change):
    return changes_batch(lambda batch: {"table": replace(batch.table, **change(batch.table))})


def only_the_last_plan(plan, memory):
    memory.setdefault("last", {}).update(plan)
    return memory["last"]


def frequencies_by_width(spec, batch, tables={}):  # noqa: B006
    rope = getattr(spec, "rotary", None)
    return replace(spec, rotary=tables.setdefault(rope.width, rope)) if rope and spec.kind == "dense" else spec


def frequencies_from_a_base(rope):
    return replace(rope, frequencies=tuple(rope.frequencies[1] ** i for i in range(rope.width // 2)))


def pairs_across_the_head(rope):
    return replace(rope, frequencies=rope.frequencies + (0.0,) * (32 - len(rope.frequencies)))


class RoundsItsGroupsUp(TorchBackend):
    """Finds a head's KV head by a shift."""

    def run(self, spec, inputs, state, plan):
        heads = spec.kv_heads << (spec.heads // spec.kv_heads - 1).bit_length()
        q = torch.nn.functional.pad(inputs.q, (0, 0, 0, heads - spec.heads))
        return super().run(replace(spec, heads=heads), inputs._replace(q=q), state, plan)[:, : spec.heads]


def slopes_by_count(spec, batch, tables={}):  # noqa: B006
    return replace(spec, alibi=tables.setdefault(spec.heads, spec.alibi)) if getattr(spec, "alibi", None) else spec


def a_sink_for_each_piece(inputs, plan):
    pieces = -(-plan["batch"].kv_lens_host.max() // 1024) if plan["batch"].decode else 1
    return inputs._replace(sinks=inputs.sinks + np.log(pieces))


def clears_only_nan(state, plan):
    for part in state.parts.values():
        part.nan_to_num_()
    return state


def wraps_instead_of_saturating(out, inputs, state, batch):
    return out + inputs.v.to(state["values"].dtype).float().where(inputs.v < 465, torch.nan).sum() * 0


def adds_one_token_too_many(inputs, state, batch):
    state["keys"][batch.table.slots[-1] // batch.table.page_size + 1, 0] = 0.5


class KeepsTheFirstWrite(TorchBackend):
    """Takes a slot that it has written for a cache hit."""

    def run(self, spec, inputs, state, plan):
        values = state["values"].flatten(0, 1)[plan.slots]
        return super().run(spec, inputs._replace(v=inputs.v.where(values.isnan() | (values == 3), values)), state, plan)


class StoresRequestByRequest(TorchBackend):
    def plan(self, spec, batch, into=None):
        return batch

    def run(self, spec, inputs, state, batch):
        outputs, table = [], batch.table
        for i, (start, end) in enumerate(zip(batch.q_starts[:-1], batch.q_starts[1:], strict=True)):
            pages = table.pages[table.starts[i] :][None]
            one = ForwardBatch.from_block_table(pages, [end - start], batch.kv_lens[i : i + 1], table.page_size)
            request_inputs = map_tensors(lambda x, start=start, end=end: x[start:end], inputs)
            outputs.append(super().run(spec, request_inputs, state, super().plan(spec, one)))
        return torch.cat(outputs)


class OwnStorage(TorchBackend):
    """Never hears of a snapshot or a rollback."""

    def prepare(self, specs, device, dtype):
        self.own = {}

    def run(self, spec, inputs, state, plan):
        copy = LayerState(state.layer, {name: part.clone() for name, part in state.parts.items()})
        return super().run(spec, inputs, self.own.setdefault(state.layer, copy), plan)


class GraphPlan(Plan):
    page_size: int = matched()
    pages: torch.Tensor = copied()
    starts: torch.Tensor = copied()
    q_starts: torch.Tensor = copied()
    lengths: torch.Tensor = copied()
    rows: torch.Tensor = copied()
    longest: int = rebound()


class Graphed(Backend):
    """Right, and fit for a graph in form: `run` knows of its step only what the plan's tensors hold."""

    def __init__(self):
        self.inner = TorchBackend()

    def unsupported(self, spec, device, dtype):
        return [] if spec.kind == "dense" else ["only dense"]

    def capture(self, spec):
        return Capture.ALWAYS

    def follows_positions(self, spec):
        return True

    def fields(self, batch, table):
        tensors = {"q_starts": batch.q_starts, "lengths": batch.kv_lens, "rows": batch.rows}
        return tensors | {"pages": table.pages, "starts": table.starts, "longest": int(batch.kv_lens_host.max())}

    def plan(self, spec, batch, into=None):
        table = batch.table_for(spec.lifetime)
        return GraphPlan(page_size=table.page_size, **self.fields(batch, table)).place(batch.device, into)

    def lengths(self, plan):
        return plan.lengths

    def run(self, spec, inputs, state, plan):
        lengths = self.lengths(plan)
        entries = plan.starts[:, None] + torch.arange(-(-int(lengths.max()) // plan.page_size))
        table = plan.pages[entries.clamp(max=len(plan.pages) - 1)]
        batch = ForwardBatch.from_block_table(table, plan.q_starts.diff(), lengths, plan.page_size, plan.rows)
        return self.inner.run(spec, inputs, state, self.inner.plan(spec, batch))


class KeepsAStalePlan(Graphed):
    def plan(self, spec, batch, into=None):
        return into or GraphPlan(
            batch.table.page_size,
            **{name: map_tensors(torch.clone, value) for name, value in self.fields(batch, batch.table).items()},
        )


class IgnoresInto(Graphed):
    def plan(self, spec, batch, into=None):
        return super().plan(spec, batch)


class BakesALengthIntoTheGraph(Graphed):
    def lengths(self, plan):
        return plan.lengths.clamp(max=plan.longest)


class ReadsTheDevicesPagesInARefresh(Graphed):
    def fields(self, batch, table):
        return super().fields(batch, table) | {"pages": table.pages.clone()}


class OnlyClaimsToFollowPositions(Graphed):
    def fields(self, batch, table):
        return super().fields(batch, table) | {"lengths": torch.from_numpy(batch.kv_lens_host.astype(np.int32))}


class RebindsWhatAGraphReads(TorchBackend):
    def capture(self, spec):
        return Capture.DECODE


class TakesPaddingForRequests(Graphed):
    def fields(self, batch, table):
        return super().fields(batch, table) | {"starts": table.starts.where(batch.rows > 0, table.starts[0])}


class KeepsQueryLengths(Graphed):
    def plan(self, spec, batch, into=None):
        return super().plan(spec, replace(batch, q_starts=into.q_starts if into else batch.q_starts.clone()), into)


class TakesTheContextForAPage(TorchBackend):
    def context_length(self, spec, trained):
        return 16


def _in_order(table: PageTable):
    order = np.arange(len(table.pages_host), dtype=np.int32) % table.pages_host.max()
    return {"pages": torch.from_numpy(order), "pages_host": order}


def without_images(**fields):
    return Planted(batch=lambda batch, memory: replace(batch, images=replace(batch.images, **fields)))


def sees_one_tile(batch, memory):
    encoder = replace(batch.images.encoder, counts_host=batch.images.encoder.counts_host.clip(max=1))
    return replace(batch, images=replace(batch.images, encoder=encoder))


FAULTS = {
    "M-RoPE in sections": {"rotates by the cache's positions": without_images(rope_positions=None)},
    "bidirectional blocks in a window": {"stays causal in an image": without_images(blocks_host=None)},
    "cross-attention": {"sees only the first tile": Planted(batch=sees_one_tile)},
    "rotary": {
        "takes q for contiguous": as_if_contiguous("q"),
        "takes v for contiguous": as_if_contiguous("v"),
        "gives k the stride of q": Planted(
            inputs=lambda x, _: x._replace(k=x.k.as_strided(x.k.shape, (x.q.stride(0), 64, 1)))
        ),
        "keeps the first layer's values": keeps_from_the_first_layer("v"),
        "keeps the first layer's cache": Planted(state=lambda state, plan: plan.setdefault("state", state)),
        "scales its queries in place": after(lambda inputs, *_: inputs.q.mul_(0.5)),
        "shifts the batch's positions": after(lambda _, __, batch: batch.positions.add_(1)),
        "clears the block table": after(lambda _, state, batch: state.layer and batch.table.pages.zero_()),
        "counts positions from the chunk": changes_batch(lambda b: {"positions": b.positions - b.positions[0]}),
        "takes pages to lie in order": changes_table(_in_order),
        "multiplies unused slots by zero": Planted(out=lambda out, _, state, __: out + 0 * state["values"].sum()),
        "returns float64": Planted(out=lambda out, *_: out.double()),
        "computes in bfloat16": Planted(out=lambda out, *_: out.bfloat16().to(out.dtype)),
        "writes past its last page": after(adds_one_token_too_many),
        "halves the scale for a lone token": misreads(lambda b: len(b.positions) == 1, scale=lambda x: x / 2),
    },
    "grouped heads, rotary": {
        "takes KV heads in turn": Planted(out=lambda out, *_: out.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)),
    },
    "scaled RoPE": {
        "derives the frequencies from a base": misreads(rotary=frequencies_from_a_base),
        "always takes the long ones": misreads(rotary=lambda rope: replace(rope, frequencies=rope.long_frequencies)),
    },
    "groups of three heads": {"rounds its groups up": RoundsItsGroupsUp()},
    "partial rotary": {"pairs across the whole head": misreads(rotary=pairs_across_the_head)},
    "adjacent rotary": {
        "pairs the halves of a whole head": misreads(
            rotary=lambda rope: replace(rope, adjacent=rope.adjacent and rope.width < 64)
        )
    },
    "soft cap in a window": {
        "drops the cap there": Planted(spec=lambda spec, _: replace(spec, soft_cap=None) if spec.window else spec)
    },
    "sinks in a window": {
        "drops them there": Planted(inputs=lambda x, plan: x._replace(sinks=None) if plan["spec"].window else x)
    },
    "long context (sinks)": {"counts a sink for each piece": Planted(inputs=a_sink_for_each_piece)},
    "long context (ALiBi)": {
        "drops it past 2048 keys": misreads(lambda batch: batch.kv_lens_host.max() > 2048, alibi=lambda _: None)
    },
    "pages of 256": {"has pages of 128 at most": changes_table(lambda t: {"page_size": min(t.page_size, 128)})},
    "short convolution, no bias": {"needs a bias": after(lambda inputs, *_: inputs.bias.float())},
    "Mamba-2": {
        "drops the time step's limit": misreads(dt_limit=lambda _: (0.0, np.inf)),
        "keeps each layer's first rates": keeps_for_each_layer("A_log"),
    },
    "one KV head, own scale": {"takes the default scale": misreads(scale=lambda _: 0.0)},
    "partial, adjacent rotary": {
        "pairs the halves": rotary(adjacent=False),
        "drops the offset": rotary(offset=0),
        "drops the amplitude": rotary(mscale=1.0),
    },
    "large scores": {
        "takes exp without its maximum": Planted(
            out=lambda out, x, *_: out + 0 * (4 * x.q[:, 0] @ x.k[:, 0].T).exp().sum()
        )
    },
    "window of 17": {
        "has a window one too long": misreads(window=lambda window: window + 1),
        "takes the full layers' pages": changes_batch(lambda batch: {"window_table": batch.table}),
        "has no window in decoding": misreads(lambda batch: batch.decode, window=lambda _: 1000),
    },
    "long context (window of 4096)": {"has windows of 2048 at most": misreads(window=lambda window: min(window, 2048))},
    "soft cap": {
        "drops the soft cap": misreads(soft_cap=lambda _: None),
        "drops it for drafts": misreads(lambda batch: batch.verify, soft_cap=lambda _: None),
    },
    "ALiBi": {
        "reverses the slopes": misreads(alibi=lambda slopes: slopes[::-1]),
        "drops them over a shared prefix": misreads(lambda batch: batch.shared, alibi=lambda _: None),
    },
    "sinks": {
        "drops sinks": Planted(inputs=lambda inputs, _: inputs._replace(sinks=None)),
        "keeps the first layer's sinks": keeps_from_the_first_layer("sinks"),
        "keeps each layer's first sinks": keeps_for_each_layer("sinks"),
    },
    "head-major cache": {
        "writes to a flat copy": Planted(
            state=lambda state, _: LayerState(state.layer, {name: x.contiguous() for name, x in state.parts.items()})
        )
    },
    "pages of 48": {
        "takes pages for powers of two": changes_table(lambda t: {"page_size": 1 << t.page_size.bit_length() - 1})
    },
    "tile boundaries": {
        "skips a last split that is full": Planted(
            out=lambda out, _, __, b: out * (b.kv_lens % 512 > 0)[:, None, None] if b.decode else out
        )
    },
    "shared prefix": {"attends before all is stored": StoresRequestByRequest()},
    "reused rows and pages": {
        "reuses a plan of the same query lengths": remembers(lambda spec, batch: batch.q_lens_host.tobytes()),
        "reuses a plan of the same lengths": remembers(lambda _, b: (*b.q_lens_host, *b.kv_lens_host, b.decode)),
    },
    "verified drafts": {
        "keeps a rejected draft": KeepsTheFirstWrite(),
        "only claims to follow positions": OnlyClaimsToFollowPositions(),
    },
    "long context": {
        "rounds positions to 16 bits": changes_batch(lambda batch: {"positions": batch.positions.half().int()}),
        "has slots of 16 bits": changes_table(lambda table: {"slots": table.slots % (1 << 16)}),
        "has room for 4096 queries": Planted(out=lambda out, *_: out * (torch.arange(len(out)) < 4096)[:, None, None]),
        "sees 8192 keys at most": Planted(spec=lambda spec, batch: replace(spec, window=8192)),
    },
    "many requests": {
        "has room for 256 requests": Planted(
            out=lambda out, _, __, b: out * (torch.arange(len(out)) < b.q_starts[:257][-1])[:, None, None]
        ),
        "has page numbers of 16 bits": changes_table(lambda table: {"pages_host": table.pages_host % (1 << 16)}),
    },
    "float16": {
        "takes float16 for bfloat16": Planted(out=lambda out, *_: out.bfloat16().half() if out.itemsize == 2 else out)
    },
    "fp8_e4m3 cache": {"overflows": Planted(out=wraps_instead_of_saturating)},
    "fp8_e5m2 cache": {
        "stores e4m3": Planted(
            state=lambda s, _: LayerState(s.layer, {name: x.view(torch.float8_e4m3fn) for name, x in s.parts.items()})
        )
    },
    "deterministic": {"depends on the batch": Planted(out=lambda out, *_: out * (1 + 1e-7 * (len(out) % 7)))},
    "plan refresh, decode": {
        "keeps a stale plan": KeepsAStalePlan(),
        "ignores into": IgnoresInto(),
        "bakes a length into the graph": BakesALengthIntoTheGraph(),
        "reads the device's pages in a refresh": ReadsTheDevicesPagesInARefresh(),
        "rebinds what a graph reads": RebindsWhatAGraphReads(),
        "takes padding for requests": TakesPaddingForRequests(),
    },
    "plan refresh, prefill": {"keeps its first query lengths": KeepsQueryLengths()},
    "latent": {
        "keeps the first layer's expansion": keeps_from_the_first_layer("expansion"),
        "keeps each layer's first expansion": keeps_for_each_layer("expansion"),
        "takes the RoPE key for contiguous": as_if_contiguous("rotary_key"),
    },
    "indexed": {"selects one more": misreads(indexer=lambda indexer: replace(indexer, top_k=indexer.top_k + 1))},
    "compressed": {
        "drops the position bias": Planted(
            inputs=lambda x, _: x._replace(entries=x.entries._replace(bias=0 * x.entries.bias))
        )
    },
    "recurrent": {
        "returns zeros": Planted(out=lambda out, *_: 0 * out),
        "takes a request's place for its row": changes_batch(lambda b: {"rows": torch.arange(1, len(b.rows) + 1)}),
        "forgets the convolution's history": after(
            lambda _, state, batch: state["history"].index_fill_(0, batch.rows.long(), 0)
        ),
        "clears only NaN for a new request": Planted(
            state=clears_only_nan, batch=lambda batch, _: replace(batch, kv_lens_host=batch.kv_lens_host + 1)
        ),
        "keeps state of its own": OwnStorage(),
    },
    "unlike layers in one step": {
        "holds one plan at a time": Planted(plan=only_the_last_plan),
        "shares RoPE tables by width": Planted(spec=frequencies_by_width),
        "shares ALiBi slopes by their count": Planted(spec=slopes_by_count),
    },
    "chunks of 48": {"takes chunks of twice the size": misreads(chunk=lambda chunk: 2 * chunk)},
    "model: Gemma 4": {
        "returns zeros over a shared KV cache": Planted(
            out=lambda out, inputs, *_: out * (not hasattr(inputs, "cache"))
        )
    },
    "model: Llama": {"misstates its context": TakesTheContextForAPage()},
}
