"""Reads the config of a family that runs on transformers' code in a process of its own.

Building such a model runs that code, which may start the GPU's driver. vLLM then forks its engine, and a child of a
process that has started the driver cannot use the GPU.
"""

import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from modeling.errors import ModelingError
from modeling.integrations.hosted import read_config
from modeling.integrations.hosted_files import HostedFiles
from modeling.loading.config import parse_config


def read_fields(files: HostedFiles, trust_remote_code: bool) -> dict[str, Any]:
    """The fields that `read_config` gives."""
    try:
        parse_config(files.config.raw, files.config.origin, "native")
    except ModelingError:
        return _in_subprocess(files, trust_remote_code)
    return read_config("vLLM", files, trust_remote_code)[0]


def _in_subprocess(*arguments: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "result")
        subprocess.run([sys.executable, "-m", __name__, path], input=pickle.dumps(arguments), check=True)
        result = pickle.loads(path.read_bytes())
    if isinstance(result, ModelingError):
        raise result
    return result


if __name__ == "__main__":
    try:
        outcome: object = read_config("vLLM", *pickle.load(sys.stdin.buffer))[0]
    except ModelingError as error:
        outcome = error
    Path(sys.argv[1]).write_bytes(pickle.dumps(outcome))
