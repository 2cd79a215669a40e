"""The text of `lm.explain()`: what was loaded, what runs each group of layers, why, and in how much memory."""

from collections.abc import Iterator

from modeling.attention import Capture
from modeling.cache.layout import format_bytes
from modeling.engine.build import overlaps_verification
from modeling.engine.engine import Engine
from modeling.engine.multimodal.inputs import image_encoder
from modeling.engine.scheduling.scheduler import Stats
from modeling.engine.speculation.network import NetworkSpeculator
from modeling.layers.draft_head import DraftHead
from modeling.loading.plan import LoadPlan
from modeling.loading.quantised.packing import describe_packing
from modeling.loading.targets import describe_unused
from modeling.loading.weights import weight_bytes

_GRAPHS = {
    Capture.NEVER: "none",
    Capture.DECODE: "decode",
    Capture.VERIFY: "decode and verification",
    Capture.ALWAYS: "decode and short prefill",
}


def explain(plan: LoadPlan, engine: Engine, name: str) -> str:
    return "\n".join([*_model_lines(plan, engine, name), *plan.sharding, *_speculation_lines(plan, engine)])


def acceptance_lines(stats: Stats) -> Iterator[str]:
    if (gained := stats.tokens_per_verification) is not None:
        yield f"drafts: so far {gained:.2f} tokens a step, over {stats.verifications:,} verifications"


def _model_lines(plan: LoadPlan, engine: Engine, name: str) -> Iterator[str]:
    model, device, family = plan.model, plan.device, plan.model.config.model_type
    weights = f"{len(plan.checkpoint.files)} weight file(s) of {name}" if plan.checkpoint else "random weights"
    yield f"model: {family}, {model.parameter_count:,} parameters, context of {plan.context:,} tokens, from {weights}"
    graphs = _GRAPHS[engine.runner.capture]
    yield f"device: {device.name} ({plan.device_reason}); layer kernels: {device.kernels}; graphs: {graphs}"
    yield f"dtype: {str(plan.dtype).removeprefix('torch.')} ({plan.dtype_reason})"
    if packing := describe_packing(model):
        yield f"quantised: {packing}"
    if plan.options.deterministic:
        yield "deterministic: results do not depend on the batch"
    yield str(plan.resolution)
    yield f"memory: weights {format_bytes(weight_bytes(model, plan.dtype))}; cache {engine.layout.describe()}"
    if on_host := weight_bytes(model, plan.dtype, on_host=True):
        yield f"  tables in host memory: {format_bytes(on_host)}"
    reason = "it has a model file" if model.implementation == "native" else f"{family} has no native file"
    yield f"implementation: {model.implementation} ({reason if plan.options.implementation == 'auto' else 'as asked'})"
    unused = plan.checkpoint.unused if plan.checkpoint else []
    if encoder := image_encoder(engine):
        tower = f"transformers' vision tower for {encoder.vision.raw['model_type']}"
        yield f"images: {'; '.join(encoder.refusals) or f'{tower}, which is loaded with the first image'}"
        unused = [tensor for tensor in unused if not encoder.tower.name_of(tensor)]
    if unused:
        yield describe_unused(unused)


def _speculation_lines(plan: LoadPlan, engine: Engine) -> Iterator[str]:
    if (drafter := plan.options.speculate) is None:
        return
    if drafter == "mtp" and plan.drafter:
        drafter = "the checkpoint's MTP head"
    elif plan.drafter:
        network = plan.drafter.model
        drafter = f"{network.description if isinstance(network, DraftHead) else 'a small model'} from {drafter}"
    count = plan.options.draft_tokens or "as many as pay"
    overlapped = "overlapped" if overlaps_verification(plan) else "not overlapped"
    yield f"speculation: {drafter}; drafts a step: {count}; verifications are {overlapped}"
    if plan.drafter and (speculator := engine.extension(NetworkSpeculator)):
        cache = speculator.layout.describe() if speculator.layout.parts else "shared with the model"
        yield f"  weights {format_bytes(plan.drafter.weight_bytes)}; cache {cache}"
