import pytest

from modeling.engine import warmup
from tests.support.setups import load
from tests.support.tiny import tokens
from tests.support.workload import REPLAYED

PROMPT = tokens(7, 0)


def warmed(rank, folder, **options):
    with pytest.MonkeyPatch.context() as patch, load(folder, max_cache_tokens=256, **options) as lm:
        patch.setattr(warmup, "MIN_PARAMETERS_FOR_WARMUP", 0)
        patch.setattr(warmup, "DECODE_REQUESTS", (1, 2))
        patch.setattr(warmup, "PREFILL_TOKENS", (16,))
        warmup.warm_up(lm._engine)
        return lm.complete([PROMPT], max_new_tokens=3, ignore_eos=True)[0].token_ids


@pytest.mark.parametrize("setup", [REPLAYED])
@pytest.mark.parametrize("kind", ["tensor_parallel", "expert_parallel"])
def test_ranks_warm_up_together(kind, setup, family, two):
    tiny = family("mixtral")
    assert two(warmed, tiny.folder, **setup, **{kind: 2}) == [tiny.greedy(PROMPT, 3)] * 2
