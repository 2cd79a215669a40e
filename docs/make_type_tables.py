"""Writes the manual's tables and counts of transformers' types, from the registry and the probes. Run `make docs`.

The probes run first, on the installed transformers, and what they find is stored in the package.
"""

import textwrap
from collections.abc import Iterable, Mapping
from pathlib import Path

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as IMAGE_TEXT

from modeling import registry
from modeling.fallback import outcomes
from modeling.fallback.outcomes import by_reason, with_verdict
from modeling.loading.config import types_without_a_file

ROOT = Path(__file__).parents[1]


class Coverage:
    def __init__(self) -> None:
        found = outcomes.outcomes(types_without_a_file())
        self.native = {*CAUSAL, *IMAGE_TEXT} & registry.models.entries.keys()
        self.native_images = {name for name in self.native & {*IMAGE_TEXT} if registry.models[name].vision_class}
        self.fallback = {*with_verdict(found, "text", "images", "images refused")}
        self.fallback_images = {*with_verdict(found, "images")}
        self.images_refused = with_verdict(found, "images refused")
        self.refused, self.undecided = with_verdict(found, "refused"), with_verdict(found, "undecided")
        self.causal = (self.native | self.fallback) & {*CAUSAL}
        self.with_images = self.native_images | self.fallback_images


def _names(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names))


def _paragraph(names: Iterable[str]) -> str:
    return textwrap.fill(_names(names), 120, break_on_hyphens=False)


def _by_reason(reasons: Mapping[str, str]) -> str:
    rows = (f"| {reason[0].upper()}{reason[1:]} | {_names(names)} |" for reason, names in by_reason(reasons).items())
    return "\n".join(["| Reason | Types |", "|---|---|", *rows])


def _counts(types: Coverage) -> str:
    text_only = (types.native | types.fallback) - types.with_images
    rows = {
        "Native: the families on this page": (types.native, types.native_images),
        "[Fallback](fallback.md#run): transformers' own code on our KV cache": (types.fallback, types.fallback_images),
        "Only their text runs": ((), text_only),
        "[Refused at load](fallback.md#refused)": (types.refused, types.refused),
        "[Not probed](fallback.md#not-probed)": (types.undecided, types.undecided),
    }
    version = transformers.__version__.rpartition(".")[0]
    lines = [f"| Of transformers {version}'s | {len(CAUSAL)} causal types | {len(IMAGE_TEXT)} image-text types |"]
    lines += ["|---|---|---|"]
    lines += [
        f"| {label} | {len(CAUSAL.keys() & {*causal}) or ''} | {len(IMAGE_TEXT.keys() & {*with_images})} |"
        for label, (causal, with_images) in rows.items()
    ]
    return "\n".join(lines)


def render() -> dict[Path, str]:
    """Each page, with new text between its markers."""
    types = Coverage()
    parts = {
        "docs/reference/models.md": {"counts": f"\n{_counts(types)}\n"},
        "docs/reference/fallback.md": {
            "run": f"\n{_paragraph(types.fallback - types.fallback_images - types.images_refused.keys())}\n",
            "with images": f"\n{_paragraph(types.fallback_images)}\n",
            "images refused": f"\n{_by_reason(types.images_refused)}\n",
            "refused": f"\n{_by_reason(types.refused)}\n",
            "not probed": f"\n{_by_reason(types.undecided)}\n",
        },
    }
    pages = {}
    for name, sections in parts.items():
        page = (ROOT / name).read_text()
        for marker, text in sections.items():
            start = page.index(opening := f"<!-- {marker} -->") + len(opening)
            page = f"{page[:start]}\n{text}\n{page[page.index('<!-- end -->', start) :]}"
        pages[ROOT / name] = page
    return pages


if __name__ == "__main__":
    for earlier in outcomes.SHIPPED.parent.glob("*.json"):
        earlier.unlink()
    outcomes.write(outcomes.SHIPPED, outcomes.probe_all(types_without_a_file()))
    for path, page in render().items():
        path.write_text(page)
