"""Reads a report's data without a browser."""

import base64
import json
import re
import zlib


def block(report, name):
    (packed,) = re.findall(f'id="data-0-{name}">([^<]*)', report.read_text())
    return json.loads(zlib.decompress(base64.b64decode(packed)))
