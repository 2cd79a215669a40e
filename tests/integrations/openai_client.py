"""Run in vLLM's environment: `openai_client.py PORT REQUEST` prints a server's answer, whole and streamed."""

import json
import sys

import openai

chat = openai.OpenAI(base_url=f"http://127.0.0.1:{sys.argv[1]}/v1", api_key="unused").chat.completions
request = json.loads(sys.argv[2])
answer = chat.create(**request, logprobs=True).choices[0]
streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chat.create(**request, stream=True))
print(json.dumps([answer.message.content, streamed, [token.logprob for token in answer.logprobs.content]]))
