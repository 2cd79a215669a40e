"""`install_sglang.py VERSION` installs the makers' wheel into this interpreter's environment, for the CPU.

Of its requirements only those are installed that its scheduler imports, beside the torch and Triton of constraints.txt.
"""

import re
import sys
from importlib.metadata import distribution, requires

from install_vllm import PINS, pip

IMPORTED = """aiohttp anthropic apache-tvm-ffi blake3 compressed-tensors distro einops fastapi gguf interegular IPython
llguidance meteorjson msgspec numba nvidia-ml-py openai openai-harmony partial_json_parser pillow prometheus-client
pybase64 pydantic python-multipart pyzmq requests scipy setproctitle soundfile transformers uvicorn uvloop watchfiles
xgrammar xxhash zstandard"""

pip("--no-deps", f"sglang=={sys.argv[1]}", "torchvision==0.28.0")
pip(*PINS, *(line for line in requires("sglang") if re.split(r"[^\w-]", line)[0] in IMPORTED.split()), "-e", ".")
pip("dill", "jsonschema")  # They come with requirements that are left out.
# SGLang imports torchvision, whose compiled operators load only beside a CUDA build of torch. None of them is called.
distribution("torchvision").locate_file("torchvision/_meta_registrations.py").write_text("")
