"""Write the channel file that attention="double_sparsity" needs, from a model's activations on a text."""

import argparse
import json

from modeling.cli.flags import add_load_flags, load_options
from modeling.cli.printing import print_notes
from modeling.evaluation.calibration import calibrate
from modeling.evaluation.data.text_files import read_text
from modeling.evaluation.outputs import check_writable, write_text
from modeling.user_files import user_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("text", nargs="+", type=user_path, help="plain text files, like those that the model will read")
    parser.add_argument("-o", "--output", type=user_path, default="channels.json", help="default: channels.json")
    parser.add_argument("--block", type=int, default=512, help="the tokens in a piece of the text (default 512)")
    parser.add_argument("--blocks", type=int, default=256, help="the most pieces that are read (default 256)")
    add_load_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    check_writable(arguments.output, arguments.text)
    notes: list[str] = []
    texts = [read_text(path, notes) for path in arguments.text]
    print_notes(notes)
    content = calibrate(arguments.model, texts, arguments.block, arguments.blocks, **load_options(arguments))
    write_text(arguments.output, json.dumps(content, separators=(",", ":")) + "\n")
    print(arguments.output)
