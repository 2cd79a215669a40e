"""Checks, with no GPU, that the warm-up reaches every variant of the products. Then compiles a few for Hopper."""

from types import SimpleNamespace

import torch

from tests.support.cards import compile_instead_of_launching


def main():
    compile_instead_of_launching()
    from triton.runtime import JITFunction

    from modeling.engine import warmup
    from modeling.kernels.reference.activation import Activation
    from modeling.kernels.reference.experts import Stacked
    from modeling.kernels.reference.packed import PackedWeight
    from modeling.kernels.reference.quantisation import Scheme
    from modeling.kernels.reference.routing import Routes
    from modeling.kernels.triton import experts, linear

    gated, compile_only, seen = Activation("silu", gated=True), JITFunction.run, set()
    schemes = [Scheme("uint4", 128, torch.bfloat16, True, interleaved=True), Scheme("e4m3", rounds_inputs=True), None]

    def empty(*shape, scheme=None, dtype=torch.bfloat16):
        if scheme:
            return PackedWeight.blank(shape, scheme, False, dtype, "meta")
        return torch.empty(shape, dtype=dtype, device="meta")

    def dense(scheme, outputs, inputs):
        weight = empty(outputs, inputs, scheme=scheme)
        return lambda tokens: linear.linear(empty(tokens, inputs), weight, activation=gated)

    def mixture(scheme, count, top_k):
        layers = [Stacked(empty(count, outputs, 1024, scheme=scheme)) for outputs in (2048, 1024)]

        def run(tokens):
            routes = Routes(empty(tokens, top_k, dtype=torch.int32), empty(tokens, top_k, dtype=torch.float32))
            experts.mix_experts(empty(tokens, 1024), routes, *layers, gated)

        return run

    def record(self, *arguments, grid, warmup, **options):
        _, specialisation, launch = self.device_caches[0][4](*arguments, **options)
        seen.add((self, str(specialisation), str(launch)))

    engine = SimpleNamespace(context=8192, chunk_tokens=8192, layout=SimpleNamespace(tokens=1 << 20, requests=1024))
    warm_up_tokens = {int(step.query_lens.sum()) for step in warmup._steps(engine)}
    JITFunction.run = record
    for scheme in schemes:
        shapes = ((1024, 1024), (6144, 4096), (28672, 4096), (4096, 14336))
        for run in [*(dense(scheme, *shape) for shape in shapes), mixture(scheme, 32, 4), mixture(scheme, 60, 6)]:
            seen.clear()
            for tokens in warm_up_tokens:
                run(tokens)
            warm = set(seen)
            for tokens in (*range(1, 70), *range(70, 600, 23), *range(600, 8193, 311)):
                run(tokens)
                assert seen == warm, (scheme, tokens, seen - warm)

    JITFunction.run = compile_only
    dense(None, 1024, 1024)(4)
    mixture(Scheme("e2m1", 32, torch.uint8, interleaved=True), 32, 4)(4)


if __name__ == "__main__":
    main()
