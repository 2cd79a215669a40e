import modeling

result = modeling.sweep("runs/helpdesk", "runs/helpdesk/held_out.jsonl")
print(result, result.best.name, result.best.interval, result.report)

lm = modeling.from_pretrained("runs/helpdesk/checkpoint-24")
print(modeling.evaluate(lm, "runs/helpdesk/held_out.jsonl", shots=2).metrics)

yes, no = lm.score([("Is ice cold? Answer:", " yes"), ("Is ice cold? Answer:", " no")])
print(yes.logprob, yes.token_logprobs, yes.is_greedy)
print(lm.perplexity(["A long text."], window=1024, stride=512).perplexity)

from modeling.integrations.trainer import EvaluationCallback

callback = EvaluationCallback("runs/helpdesk/held_out.jsonl", every=100)  # for Trainer(..., callbacks=[callback])
