"""The calls for asyncio give what the plain ones give, share steps, and end when they are cancelled."""

import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import torch

from modeling import ModelingError
from modeling.engine import lock
from tests.support.agreement import assert_close
from tests.support.setups import GPU_FLOAT32, QUEUED, TORCH, assert_idle, load
from tests.support.tiny import tokens

MESSAGES = [{"role": "user", "content": "Hi"}]
FIXED = {"max_new_tokens": 12, "ignore_eos": True}
LONG = {"max_new_tokens": 1000, "ignore_eos": True}


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


@pytest.mark.parametrize("setup", [TORCH, QUEUED, GPU_FLOAT32])
def test_concurrent_calls_share_steps_and_give_what_transformers_gives(llama, setup):
    lm, prompts = load(llama.folder, setup), [tokens(5 + seed % 7, seed) for seed in range(40)]

    async def main():
        return await asyncio.gather(
            lm.ascore([(prompts[0], prompts[1])]), *(lm.acomplete([prompt], **FIXED) for prompt in prompts)
        )

    (score,), *outputs = asyncio.run(main())
    assert lm.stats.steps < 40 * 12 / 4
    assert [out.token_ids for (out,) in outputs[::8]] == [llama.greedy(prompt, 12) for prompt in prompts[::8]]
    assert [out for (out,) in outputs] == lm.complete(prompts, **FIXED)
    assert_close(torch.tensor(score.token_logprobs), llama.logprobs(*prompts[:2]))
    assert_idle(lm)


def test_texts_of_concurrent_calls_are_tokenised_together_and_stay_apart(llama, monkeypatch):
    lm, texts, batches = load(llama.folder), [f"Text {i}" for i in range(30)] + ["<s>Hi", "\ud83d"], []
    chats = [[{"role": "user", "content": text}] for text in texts[:30]]
    expected = lm.complete(texts[:-1], **FIXED) + lm.chat(chats, **FIXED)
    tokenise = type(lm.tokenizer).__call__
    monkeypatch.setattr(type(lm.tokenizer), "__call__", lambda s, t, **k: batches.append(t) or tokenise(s, t, **k))

    async def main():
        calls = [*(lm.acomplete([text], **FIXED) for text in texts), *(lm.achat([chat], **FIXED) for chat in chats)]
        return await asyncio.gather(*calls, return_exceptions=True)

    found = asyncio.run(main())
    assert "surrogate" in str(found.pop(len(texts) - 1)) and [out for (out,) in found] == expected
    assert len(batches) < 30


def test_chat_and_stream(llama):
    lm, options = load(llama.folder), {"temperature": 1.0, "seed": 3, **FIXED}
    whole = lm.chat(MESSAGES, **options)

    async def main():
        stream = lm.astream(MESSAGES, **options)
        with pytest.raises(ModelingError, match="read to the end"):
            _ = stream.completion
        return [piece async for piece in stream], stream.completion, await lm.achat(MESSAGES, **options)

    pieces, streamed, answer = asyncio.run(main())
    assert len(pieces) > 1 and "".join(pieces) == whole.text and streamed == answer == whole
    assert streamed.prompt_tokens == whole.prompt_tokens > 0


def test_the_loop_runs_while_a_step_does_and_a_bad_call_fails_alone(llama):
    lm, in_step, go_on = load(llama.folder), threading.Event(), threading.Event()

    async def main():
        good = asyncio.create_task(lm.acomplete([[5]], **FIXED))
        await until(in_step.is_set)
        go_on.set()
        bad = [lm.acomplete(["a" * 2000]), lm.achat(MESSAGES, top_q=1), anext(lm.astream("a", n=2)), lm.acomplete([])]
        return await asyncio.gather(good, *bad, return_exceptions=True)

    def hold_the_step(*_):
        in_step.set()
        assert go_on.wait(60)

    with lm.model.register_forward_hook(hold_the_step):
        (good,), *errors, nothing = asyncio.run(main())
    assert good.token_ids == llama.greedy([5], 12) and nothing == []
    for error, cause in zip(errors, ["context length", "top_q", "one sample"], strict=True):
        assert isinstance(error, ModelingError) and cause in str(error)


@pytest.mark.parametrize("setup", [TORCH, QUEUED])
@pytest.mark.parametrize("how", ["cancel", "before it starts", "close a stream", "drop a stream"])
def test_cancelling_ends_the_request_and_frees_its_pages(llama, setup, how):
    lm = load(llama.folder, setup)

    async def main():
        if "stream" in how:
            await anext(stream := lm.astream("Hi", **LONG))
            if how == "close a stream":
                await stream.aclose()
            del stream
            gc.collect(0)
        else:
            task = asyncio.create_task(lm.acomplete(["Hi", "Ho"], **LONG))
            await (until(lambda: lm.stats.generated_tokens) if how == "cancel" else asyncio.sleep(0))
            task.cancel()
        (out,) = await lm.acomplete([[5]], **FIXED)
        assert_idle(lm)
        return out

    assert asyncio.run(main()).token_ids == llama.greedy([5], 12)
    assert lm.stats.generated_tokens < 500


def test_async_calls_join_the_steps_of_a_thread(llama):
    lm = load(llama.folder)

    async def main():
        thread = asyncio.create_task(asyncio.to_thread(lm.complete, [[6]], max_new_tokens=600, ignore_eos=True))
        await until(lambda: lm.stats.steps)
        (short,) = await lm.acomplete([[5]], **FIXED)
        assert not thread.done()
        return short, await thread

    short, (long,) = asyncio.run(main())
    assert (short.token_ids, long.token_ids[:12]) == (llama.greedy([5], 12), llama.greedy([6], 12))
    assert lm.stats.steps == 600


def test_a_fault_in_a_step_fails_one_call_and_closing_fails_all(llama):
    lm, faults = load(llama.folder), [torch.OutOfMemoryError()]

    def fail_once(*_):
        if faults and lm.stats.requests == 3:
            raise faults.pop()

    async def three(**options):
        return await asyncio.gather(*(lm.acomplete([[5]], **options) for _ in range(3)), return_exceptions=True)

    with lm.model.register_forward_hook(fail_once):
        *outputs, error = asyncio.run(three(**FIXED))
    assert isinstance(error, torch.OutOfMemoryError)
    assert [out.token_ids for (out,) in outputs] == [llama.greedy([5], 12)] * 2

    async def close_meanwhile():
        calls = asyncio.create_task(three(**LONG))
        await until(lambda: lm.stats.requests > 3)
        lm.close()
        return await calls

    assert all("closed" in str(error) for error in asyncio.run(close_meanwhile()))


def test_waiting_threads_sleep_while_one_steps(llama, monkeypatch):
    lm, turns, run = load(llama.folder), [], lock.EngineLock.run
    monkeypatch.setattr(
        lock.EngineLock, "run", lambda *arguments: turns.append(threading.get_ident()) or run(*arguments)
    )
    monkeypatch.setattr(lock, "_DOZE_SECONDS", 600)
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda n: lm.complete([[5]], max_new_tokens=50 + n, ignore_eos=True), range(8)))
    assert [out.token_ids[:9] for (out,) in found] == [llama.greedy([5], 9)] * 8
    assert len(turns) == lm.stats.steps
    assert sum(first != second for first, second in pairwise(turns)) < 8


def test_a_progress_bar(llama, capsys):
    lm = load(llama.folder)
    assert lm.complete(["a", "b", "c"], progress=True, **FIXED) == lm.complete(["a", "b", "c"], **FIXED)
    assert "3/3" in capsys.readouterr().err
    asyncio.run(lm.achat([MESSAGES] * 4, progress=True, **FIXED))
    assert "4/4" in capsys.readouterr().err
    lm.embed(["a", "b"], progress=True)
    assert "2/2" in capsys.readouterr().err
    lm.score([("a", "b")])
    assert capsys.readouterr().err == ""
