"""Stream a model's answer to a prompt, through its chat template if it has one."""

import argparse
import sys
from dataclasses import asdict
from typing import Any

from modeling import ModelingError, from_pretrained
from modeling.api.images.files import open_image, plain_source
from modeling.api.streams import Stream
from modeling.api.text.structured_output import checked_grammar
from modeling.cli.flags import add_flags, add_load_flags, flag_of, given_flags, load_options
from modeling.cli.printing import print_json, print_notes
from modeling.errors import printable
from modeling.evaluation.data.text_files import decode_text
from modeling.options.sampling import TRUNCATION, CompletionKeywords, CompletionOptions, ToolKeywords


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("prompt", help="the text, or - to read it from standard input")
    parser.add_argument("--image", action="append", metavar="FILE", help="show it before the text; may be repeated")
    parser.add_argument("--raw", action="store_true", help="continue the text without the chat template")
    parser.add_argument("--explain", action="store_true", help="first print to stderr what runs where")
    parser.add_argument("--json", action="store_true", help="print whole completions as JSON, for --n and --logprobs")
    add_flags(parser, "generation", CompletionKeywords)
    add_flags(parser, "the chat template", ToolKeywords)
    add_load_flags(parser)


def _read_prompt(argument: str) -> str:
    notes: list[str] = []
    prompt = decode_text(sys.stdin.buffer.read(), "Standard input", notes) if argument == "-" else argument
    print_notes(notes)
    if not prompt:
        raise ModelingError("The prompt is empty.")
    return prompt


def _print_stream(stream: Stream) -> str:
    """Returns the finish reason."""
    for piece in stream:
        print(printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)
    print()
    return stream.completion.finish_reason


def run(arguments: argparse.Namespace) -> None:
    options = given_flags(arguments, CompletionKeywords)
    checked = CompletionOptions(**options)
    for name in () if checked.temperature else checked.given(TRUNCATION):
        raise ModelingError(f"{flag_of(name)} applies only to sampling. Add a --temperature above 0.")
    if not arguments.json and (checked.n > 1 or checked.logprobs or checked.top_logprobs):
        raise ModelingError("--n, --logprobs and --top-logprobs need --json.")
    constrained = checked_grammar(options) is not None
    text = _read_prompt(arguments.prompt)
    if arguments.image and arguments.raw:
        raise ModelingError("--image needs the chat template, so it cannot go with --raw.")
    images = [{"type": "image", "image": open_image(plain_source(name))} for name in arguments.image or ()]
    lm = from_pretrained(arguments.model, **load_options(arguments))
    if arguments.explain:
        print(lm.explain(), file=sys.stderr)
    options |= given_flags(arguments, ToolKeywords)
    prompt: Any = text
    if images or (not arguments.raw and getattr(lm.tokenizer, "chat_template", None)):
        prompt = [{"role": "user", "content": [*images, {"type": "text", "text": text}] if images else text}]
    if arguments.json:
        completions = lm.complete([prompt], **options) if prompt is text else lm.chat([prompt], **options)
        print_json({"completions": [asdict(completion) for completion in completions]})
    elif _print_stream(lm.stream(prompt, **options)) == "length" and constrained:
        print_notes(["The output was cut off by its length, so it may not be complete. Raise --max-new-tokens."])
