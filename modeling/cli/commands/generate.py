"""Stream a model's answer to a prompt, through its chat template if it has one."""

import argparse
import sys

from modeling import ModelingError, from_pretrained
from modeling.cli.loading import add_load_arguments, load_options

_SAMPLING = {
    "max_new_tokens": int,
    "temperature": float,
    "top_k": int,
    "top_p": float,
    "min_p": float,
    "repetition_penalty": float,
    "seed": int,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("prompt", help="the text, or - to read it from standard input")
    parser.add_argument("--raw", action="store_true", help="continue the text without the chat template")
    parser.add_argument("--explain", action="store_true", help="first print to stderr what runs where")
    parser.add_argument("--stop", action="append", help="end before this text; may be repeated")
    for name, kind in _SAMPLING.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind)
    add_load_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    prompt = sys.stdin.read() if arguments.prompt == "-" else arguments.prompt
    if not prompt:
        raise ModelingError("The prompt is empty.")
    lm = from_pretrained(arguments.model, **load_options(arguments))
    if arguments.explain:
        print(lm.explain(), file=sys.stderr)
    if not arguments.raw and getattr(lm.tokenizer, "chat_template", None):
        prompt = [{"role": "user", "content": prompt}]
    for piece in lm.stream(prompt, **{name: getattr(arguments, name) for name in (*_SAMPLING, "stop")}):
        print(piece, end="", flush=True)
    print()
